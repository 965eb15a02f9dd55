"""Derivatives of any order: for `forward_mode`, a bias, a dense mask, dropout or learned arrays.

`custom_vjp` would not do for those. Under `vmap` it makes a shared bias's gradient once for each
element, before it sums them. It also has no `jvp`, which the functions that our drop-ins replace
have. Nor would `custom_jvp`: the gradient of a `scan` drops the rule that a second one needs.

| primitive | runs | under `vmap` | its tangent | its transpose |
|---|---|---|---|---|
| `_attend` | the forward pass | gains a mapped axis | `_tangent` | |
| `_tangent` | plain JAX | plain JAX | plain JAX | `_pull_back` |
| `_pull_back` | the backward pass | `vmap` of that | plain JAX | |

So a first gradient runs the two passes, and never traces the plain JAX.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, mlir
from jax.interpreters.batching import primitive_batchers

from jax_fa4._backends.choice import warn_when_lowered
from jax_fa4._backends.registry import KERNEL_NAMES
from jax_fa4._backends.xla import dense
from jax_fa4._core.jax_flags import default_promotion
from jax_fa4._core.lowering import run_eagerly
from jax_fa4._core.operands import TABLE, Operands
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding.mesh_types import sharded_like
from jax_fa4._transforms import batching, gradients
from jax_fa4._transforms.gradients import Results

Arrays = Sequence[jax.Array]
Axes = Sequence[int | None]
Function = Callable[..., Arrays]

_COTANGENTS = ("dout", "dlse")
_NO_KERNELS = "the kernels have first derivatives only, in reverse mode"


@dataclasses.dataclass(frozen=True)
class _Call:
    """Names the flat arguments of a primitive: the operands, then the tangents of `wanted`."""

    problem: Problem
    names: tuple[str, ...]
    wanted: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return " ".join((*self.names, *(f"d{name}" for name in self.wanted)))

    def operands(self, arrays: Arrays) -> Operands:
        return dict(zip(self.names, arrays, strict=False))


def attend(problem: Problem, operands: Operands) -> Results:
    def run(*arrays: jax.Array) -> Arrays:
        results = batching.run_pass(Pass.FORWARD, problem, call.operands(arrays))
        return results["out"], results["lse"]

    call, arrays = _Call(problem, (*operands,)), operands.values()
    out, lse = _attend.bind(*arrays, program=jax.make_jaxpr(run)(*arrays), call=call)
    return out, lse


def _attend_mapped(arrays: Arrays, axes: Axes, *, call: _Call, **_: Any) -> tuple[Results, Axes]:
    pairs = zip(arrays, axes, strict=True)
    arrays = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    return attend(call.problem, call.operands(arrays)), (0, 0)


def _attend_jvp(
    arrays: Arrays, tangents: Arrays, *, program: ClosedJaxpr, call: _Call
) -> tuple[Results, Arrays]:
    operands = call.operands(arrays)
    moving = {name: x for name, x in call.operands(tangents).items() if _moves(x)}
    gradients.check_differentiable(call.problem, operands, moving)
    results = gradients.named(*_attend.bind(*arrays, program=program, call=call))
    saved = gradients.residuals(operands, *results)
    call = _Call(call.problem, (*saved,), (*moving,))
    return results, _tangent.bind(*saved.values(), *moving.values(), call=call)


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def _tangent_types(*types: Any, call: _Call) -> tuple[Any, Any]:
    saved: dict[str, Any] = call.operands(types)
    return saved["out"], saved["lse"].update(dtype=jnp.dtype(jnp.float32))


def _plain_tangent(*arrays: jax.Array, call: _Call) -> Arrays:
    saved = call.operands(arrays)
    primals, tangents = [saved[name] for name in call.wanted], list(arrays[len(call.names) :])
    return jax.jvp(functools.partial(_plain_attention, call, saved), primals, tangents)[1]


def _tangent_mapped(arrays: Arrays, axes: Axes, *, call: _Call) -> tuple[Arrays, Axes]:
    return jax.vmap(functools.partial(_plain_tangent, call=call), tuple(axes))(*arrays), (0, 0)


def _tangent_jvp(arrays: Arrays, tangents: Arrays, *, call: _Call) -> tuple[Arrays, Arrays]:
    return _jvp(functools.partial(_plain_tangent, call=call), arrays, tangents)


def _tangent_transpose(cotangents: Arrays, *arrays: Any, call: _Call) -> list[jax.Array | None]:
    saved = call.operands(arrays)
    given = {name: x for name, x in zip(_COTANGENTS, cotangents, strict=True) if _moves(x)}
    names, count = (*given,), len(saved)

    def with_passes(*arrays: jax.Array) -> Arrays:
        saved, given = call.operands(arrays), dict(zip(names, arrays[count:], strict=True))
        found = gradients.pull_back(batching.run_pass, call.problem, call.wanted, saved, given)
        return [found[x] if x in found else jnp.zeros_like(saved[x]) for x in call.wanted]

    def plain(*arrays: jax.Array) -> Arrays:
        saved, given = call.operands(arrays), dict(zip(names, arrays[count:], strict=True))
        primals = (saved[name] for name in call.wanted)
        results, pull_back = jax.vjp(functools.partial(_plain_attention, call, saved), *primals)
        pairs = zip(_COTANGENTS, results, strict=True)
        return pull_back(tuple(given.get(name, jnp.zeros_like(x)) for name, x in pairs))

    found = _bind_pull_back(with_passes, plain, [*saved.values(), *given.values()])
    # A tangent that is a constant here takes no cotangent.
    pairs = zip(found, arrays[count:], strict=True)
    return [None] * count + [x if ad.is_undefined_primal(tangent) else None for x, tangent in pairs]


def _bind_pull_back(run: Function, plain: Function, arrays: Arrays) -> Arrays:
    """`run(*arrays)`, which differentiates as `plain`. The two must be the same function."""
    return _pull_back.bind(*arrays, program=jax.make_jaxpr(run)(*arrays), plain=plain)


def _pull_back_mapped(
    arrays: Arrays, axes: Axes, *, program: ClosedJaxpr, plain: Function
) -> tuple[Arrays, Axes]:
    run, plain = (jax.vmap(x, tuple(axes)) for x in (jaxpr_as_fun(program), plain))
    results = _bind_pull_back(run, plain, arrays)
    return results, [0] * len(results)


def _pull_back_jvp(
    arrays: Arrays, tangents: Arrays, *, program: ClosedJaxpr, plain: Function
) -> tuple[Arrays, Arrays]:
    return _pull_back.bind(*arrays, program=program, plain=plain), _jvp(plain, arrays, tangents)[1]


def _jvp(function: Function, arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    """`jax.jvp`, for tangents as a rule gets them."""
    moving = {i: x for i, x in enumerate(tangents) if _moves(x)}

    def of_moving(primals: dict[int, jax.Array]) -> Arrays:
        return list(function(*(primals.get(i, x) for i, x in enumerate(arrays))))

    return jax.jvp(of_moving, ({i: arrays[i] for i in moving},), (moving,))


@default_promotion()
def _plain_attention(call: _Call, saved: Operands, *primals: jax.Array) -> Results:
    """The forward pass again, as a function of the wanted operands. It reads no saved result."""
    problem, operands = call.problem, saved | dict(zip(call.wanted, primals, strict=True))
    like = operands.pop("out"), operands.pop("lse")
    if problem.backend in KERNEL_NAMES and not problem.forward_mode:
        raise ValueError(
            f'{problem.backend_keyword}="{problem.backend}" cannot run a jvp or a second '
            f'derivative: {_NO_KERNELS}; "xla" can, and forward_mode=True lets plain JAX do it'
        )
    if problem.context_axes:
        raise NotImplementedError(
            "attention with context_axis has first derivatives only, in reverse mode"
        )
    if problem.backend == "auto" and not problem.forward_mode:
        operands["q"] = warn_when_lowered(operands["q"], _NO_KERNELS, problem.backend_keyword)
    for name, x in operands.items():
        if TABLE[name].is_read_by_mods and jnp.issubdtype(x.dtype, jnp.floating):
            operands[name] = x.astype(jnp.float32)  # so that its gradient is summed in that
    return sharded_like(like, functools.partial(dense.attend, problem))(operands)


def _run_program(*arrays: jax.Array, program: ClosedJaxpr, **_: Any) -> Arrays:
    return jaxpr_as_fun(program)(*arrays)


def _define(name: str, run: Function, mapped: Callable[..., Any], jvp: Any) -> Primitive:
    primitive = Primitive(f"jax_fa4_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(run_eagerly, primitive))
    mlir.register_lowering(primitive, mlir.lower_fun(run))
    primitive_batchers[primitive] = mapped
    ad.primitive_jvps[primitive] = jvp
    return primitive


# The passes are traced when they are bound, since dividing them needs the caller's mesh.
_attend = _define("attend", _run_program, _attend_mapped, _attend_jvp)
_pull_back = _define("pull_back", _run_program, _pull_back_mapped, _pull_back_jvp)
for _primitive in _attend, _pull_back:
    _primitive.def_effectful_abstract_eval(
        lambda *_, program, **params: (program.out_avals, program.effects)
    )
_tangent = _define("tangent", _plain_tangent, _tangent_mapped, _tangent_jvp)
_tangent.def_abstract_eval(_tangent_types)
ad.primitive_transposes[_tangent] = _tangent_transpose
