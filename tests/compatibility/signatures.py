"""Signatures as text, and whether one takes every call that another took."""

import functools
import importlib
import inspect
from inspect import Parameter

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
LINEN_ATTRIBUTES = {"parent", "name", "scope"}  # which linen gives to every module
ATTRIBUTE = "attribute"  # in place of a signature, for a property, a field or a constant


def find(module, name):
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def parameters_of(function):
    """Without annotations, and with defaults that are literals."""
    return [
        parameter.replace(annotation=Parameter.empty, default=_literal(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
    ]


def own_parameters_of(function):
    """Leaves out the fields that a linen module inherits, which vary with Flax's version."""
    if derives_from("flax.nnx", function):
        return parameters_of(function.__init__)[1:]  # its metaclass takes anything
    if derives_from("flax.linen", function):
        own = vars(function).keys() - LINEN_ATTRIBUTES
        return [parameter for parameter in parameters_of(function) if parameter.name in own]
    return parameters_of(function)


def derives_from(package, value):
    return inspect.isclass(value) and any(x.__module__.startswith(package) for x in value.__mro__)


def _literal(default):
    if default is Parameter.empty or isinstance(default, int | float | str | tuple | None):
        return default
    if inspect.isclass(default):
        return f"<{default.__name__}>"
    # Any function will do for another: what it does is for other tests to say.
    return "<function>" if callable(default) else f"<{type(default).__name__}>"


def to_text(parameters):
    return str(inspect.Signature(parameters))


def parse(text):
    return parameters_of(eval(f"lambda {text[1:-1]}: None"))


def breaking_changes(old, new):
    """What differs between two lists of parameters, other than optional additions."""
    was, now = ({parameter.name: parameter for parameter in each} for each in (old, new))
    for name, parameter in was.items():
        if name not in now:
            yield f"{name} is gone"
        elif now[name].kind != parameter.kind:
            yield f"{name} is now {now[name].kind.description}"
        elif parameter.default is not Parameter.empty and str(now[name]) != str(parameter):
            yield f"{parameter} is now {now[name]}"
    for name, parameter in now.items():
        is_optional = parameter.default is not Parameter.empty or parameter.kind in VARIADIC
        if name not in was and not is_optional:
            yield f"{name} is new and required"
    positional = [name for name in was if was[name].kind in POSITIONAL]
    same_order = [name for name in now if name in was] == [name for name in was if name in now]
    if not same_order or list(now)[: len(positional)] != positional:
        yield f"the order is now {', '.join(now)}"
