"""Runs a pass on every device's own shard, whatever kind of mesh axes there are.

Explicit axes are in the operands' types, so `shard_map` divides along them at once. Auto axes are
known only to XLA's partitioner, which asks us through `custom_partitioning`. Manual axes are
divided already. Without all this, XLA would gather the operands and repeat the work everywhere.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend import source_info_util
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jax_fa4._core.lowering import when_lowered
from jax_fa4._core.operands import (
    LogicalAxis,
    Operands,
    Shapes,
    has_symbolic_shapes,
    logical_axes_of,
    result_types,
)
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._sharding.division import Division, divisible_sizes, mesh_axes_of
from jax_fa4._sharding.group import Group
from jax_fa4._sharding.local_pass import RunPass
from jax_fa4._sharding.mesh_types import USUALLY_SHARDS, MeshAxes, reshard, vary_like, without_mesh
from jax_fa4._sharding.shards import run_manual_shard, run_shard
from jax_fa4._sharding.strategy import require_divisible_heads, require_divisible_tokens

# XLA pastes what `custom_partitioning` lowers into the caller's program, but not its table of stack
# frames. Their numbers then dangle, and can form a cycle on which the compiler never ends. So our
# files get no frames, and an operation's source is the caller's line.
source_info_util.register_exclusion(f"{Path(__file__).parents[1]}{os.sep}")


def run_pass(run: RunPass, direction: Pass, problem: Problem, operands: Operands) -> Operands:
    """`run` is the pass on one device."""
    mesh = _mesh_of(operands)
    if problem.context_axes:
        run = functools.partial(run_manual_shard, Group(problem.context_axes, mesh.shape), run)
    elif problem.context_parallel in ("ring", "all_to_all") and not has_symbolic_shapes(operands):
        _check_early(mesh, problem, operands)
    if not mesh.manual_axes and not mesh.explicit_axes:
        return _over_auto_axes(run, direction, problem, operands)
    if has_symbolic_shapes(operands):  # JAX 0.10 crashes where a `shard_map` reads their values
        raise ValueError(
            f"attention on the mesh {dict(mesh.shape)} needs concrete shapes, but q has shape "
            f"{operands['q'].shape}: export it for one device, or once for each shape"
        )
    if not mesh.auto_axes and not mesh.explicit_axes:
        return run(direction, problem, operands)

    types = {name: jax.typeof(array) for name, array in operands.items()}
    given = {name: mesh_axes_of(name, problem, types) for name in "qkv"}
    if mesh.manual_axes:
        given["q"] = _with_auto_axes_placed(mesh, given["q"], divisible_sizes(problem, types))
        if "key" in given["k"]:  # guessed to lie as the queries do
            given["k"]["key"] += tuple(x for x in given["q"]["row"] if x in mesh.auto_axes)
    division = Division.following(direction, problem, operands, given, mesh.shape)
    # Results have q's type, wherever they were made. A gradient gets its operand's later.
    typed = division
    if direction is Pass.FORWARD:
        typed = Division.around_queries(direction, problem, operands, given, mesh.shape)
    shardings = _shardings(mesh, typed, result_types(direction, problem, operands))
    if mesh.manual_axes or not mesh.auto_axes:
        results = _over_known_axes(mesh, division, run, direction, problem, operands)
        return {name: reshard(x, shardings[name]) for name, x in results.items()}
    # With both kinds, the partitioner sees all axes, and we only state the results' types.
    return jax.sharding.auto_axes(
        functools.partial(_over_auto_axes, run, direction, problem),
        out_sharding=shardings,
    )(operands)


def _check_early(mesh: AbstractMesh, problem: Problem, operands: Operands) -> None:
    """Raises if the named strategy fits none of the axes that could shard the queries.

    Only XLA's partitioner knows which Auto axis does, and it would bury the error in its own.
    """
    (rows, heads), keys = operands["q"].shape[-3:-1], operands["k"].shape[-3]
    axes = (axis for axis in mesh.auto_axes if USUALLY_SHARDS.get(axis, "row") == "row")
    sizes = [size for axis in axes if (size := mesh.shape[axis]) > 1 and rows % size == 0]
    if sizes and all(keys % size for size in sizes):
        require_divisible_tokens(problem, rows, keys, sizes[0])
    if sizes and all(heads % size for size in sizes) and problem.context_parallel == "all_to_all":
        require_divisible_heads(heads, sizes[0])


def _mesh_of(operands: Operands) -> AbstractMesh:
    """The current mesh or, where none is set, that of the operands."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(array).sharding.mesh for array in operands.values()]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _shardings(
    mesh: Mesh | AbstractMesh, division: Division, names: Iterable[str]
) -> dict[str, NamedSharding]:
    return {name: NamedSharding(mesh, division.spec(name)) for name in names}


def _over_known_axes(
    mesh: AbstractMesh,
    division: Division,
    run: RunPass,
    direction: Pass,
    problem: Problem,
    operands: Operands,
) -> Operands:
    specs = {name: division.spec(name) for name in operands}
    placed = {name: reshard(x, NamedSharding(mesh, specs[name])) for name, x in operands.items()}
    results = jax.shard_map(
        functools.partial(run_shard, division, run, direction, problem),
        mesh=mesh,
        in_specs=(specs,),
        out_specs={
            name: division.spec(name) for name in result_types(direction, problem, operands)
        },
        check_vma=False,
    )(placed)
    # Unchecked, the results may forget which of the caller's Manual axes they vary over.
    return vary_like(results, operands.values())


def _with_auto_axes_placed(
    mesh: AbstractMesh, axes: dict[LogicalAxis, MeshAxes], sizes: dict[LogicalAxis, int]
) -> dict[LogicalAxis, MeshAxes]:
    """Gives each Auto axis the first logical axis, from its likeliest on, that it divides.

    Inside a `shard_map` over only some axes, XLA's partitioner cannot call back to say how the
    others shard q. A wrong guess costs an exchange of shards, but is correct and repeats no work.
    """
    axes = dict(axes)
    for axis in mesh.auto_axes:
        usual = USUALLY_SHARDS.get(axis, "head" if axis == mesh.axis_names[-1] else "mapped")
        for logical in sorted(sizes, key=lambda logical: logical != usual):
            if sizes[logical] % math.prod(mesh.shape[x] for x in (*axes[logical], axis)) == 0:
                axes[logical] += (axis,)
                break
    return axes


def _over_auto_axes(
    run: RunPass, direction: Pass, problem: Problem, operands: Operands
) -> Operands:
    operands = operands | {"q": when_lowered(operands["q"], _refuse_export_over_devices)}
    if has_symbolic_shapes(operands):  # so this is an export, and for one device
        return run(direction, problem, operands)

    @custom_partitioning
    def partitioned(operands: Operands) -> Operands:
        return run(direction, problem, operands)

    partition = functools.partial(_partition, run, direction, problem)
    partitioned.def_partition(
        partition,
        sharding_rule=_sharding_rule(direction, problem, operands),
        infer_sharding_from_operands=lambda *call: partition(*call)[2],  # for GSPMD, not Shardy
    )
    return partitioned(operands)


def _refuse_export_over_devices(platform: str, module: mlir.ModuleContext) -> None:
    """XLA's partitioner divides the pass by calling back into this process."""
    devices = getattr(module.axis_context, "num_devices", 1)
    if module.lowering_parameters.for_export and devices > 1:
        raise ValueError(
            f"attention cannot be exported for {devices} devices on Auto mesh axes: "
            "use Explicit axes (jax.make_mesh's default), or call it inside jax.shard_map"
        )


def _partition(
    run: RunPass,
    direction: Pass,
    problem: Problem,
    mesh: Mesh,
    arguments: tuple[Shapes],
    results: Shapes,
) -> tuple[Mesh, Callable[[Operands], Operands], Any, Any]:
    """States the shardings that we require; XLA moves whatever has another."""
    (operands,) = arguments
    given = {name: mesh_axes_of(name, problem, operands) for name in "qkv"}
    division = Division.following(direction, problem, operands, given, mesh.shape)

    def local(operands: Operands) -> Operands:
        with without_mesh():
            return run_shard(division, run, direction, problem, operands)

    return mesh, local, _shardings(mesh, division, results), (_shardings(mesh, division, operands),)


def _sharding_rule(direction: Pass, problem: Problem, operands: Operands) -> SdyShardingRule:
    """Lets shardings spread between axes of one logical axis and size.

    Query heads are not written as (KV heads x group): Shardy cannot split such a product among
    more shards than there are KV heads.
    """
    kin: dict[LogicalAxis, LogicalAxis] = {"key": "row", "kv_head": "head"}

    def factors(name: str, array: Any) -> tuple[str, ...]:
        logical_axes = logical_axes_of(name, problem, {**operands, name: array})
        return tuple(
            f"{name}_{axis}" if logical is None else f"logical_{kin.get(logical, logical)}_{size}"
            for axis, (logical, size) in enumerate(zip(logical_axes, array.shape, strict=True))
        )

    def mappings(arrays: Shapes) -> tuple[ArrayMapping, ...]:
        return tuple(ArrayMapping(*factors(name, arrays[name])) for name in sorted(arrays))

    return SdyShardingRule(mappings(operands), mappings(result_types(direction, problem, operands)))
