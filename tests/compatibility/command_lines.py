"""Prints the flags of programs as JSON: `python command_lines.py "MODULE [COMMAND]"...`.

Each program runs until it parses its command line. That needs a process apart from the tests,
because Abseil's flags are global.
"""

import argparse
import importlib
import json
import runpy
import sys
from unittest import mock

from absl import app, flags


class Parsing(BaseException):
    """Stops a program, and carries its parser."""


def stop(parser, *args, **kwargs):
    raise Parsing(parser)


def flags_of(program):
    module, *arguments = program.split()
    known = set(flags.FLAGS)
    importlib.import_module(module)  # flags that libraries define are not the program's
    forget_flags_but(known)
    if module != "jax_fa4":
        del sys.modules[module]  # it is about to run again, as __main__
    try:
        with (
            mock.patch.object(sys, "argv", [module, *arguments]),
            mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
            mock.patch.object(flags.FlagValues, "__call__", stop),
        ):
            runpy.run_module(module, run_name="__main__")
    except Parsing as parsing:
        (parser,) = parsing.args
        if isinstance(parser, argparse.ArgumentParser):
            return dict(argparse_flags(parser))
        names = set(parser) - known if parser is flags.FLAGS else set(parser)
        return {f"--{name}": abseil_flag(parser[name]) for name in sorted(names)}
    finally:
        forget_flags_but(known)
    raise AssertionError(f"{program} parsed no command line")


def forget_flags_but(known):
    flags.FLAGS.remove_flag_values(set(flags.FLAGS) - known)


def abseil_flag(flag):
    choices = getattr(flag.parser, "enum_values", None) or getattr(flag.parser, "member_names", [])
    kind = "string" if choices else flag.flag_type()
    default = "<this Python>" if flag.default == sys.executable else flag.default
    return {"type": kind, "default": default, "choices": list(choices), "required": False}


def argparse_flags(parser):
    positions = (f"argument {i}" for i in range(1, 100))
    for action in parser._actions:
        if action.default == argparse.SUPPRESS or type(action).__module__.startswith("absl"):
            continue  # the library's own, such as --help
        kind = {None: "string", str: "string"}.get(action.type) or action.type.__name__
        kind = {None: kind, 0: "bool"}.get(action.nargs, f"{kind}{action.nargs}")
        flag = {"type": kind, "default": action.default, "choices": list(action.choices or [])}
        for name in action.option_strings or [next(positions)]:
            yield name, flag | {"required": action.required and action.nargs != "*"}


if __name__ == "__main__":
    sys.path[0] = ""  # the programs are in the current folder, as with `python -m`
    app.define_help_flags()
    print(json.dumps({program: flags_of(program) for program in sys.argv[1:]}, default=str))
