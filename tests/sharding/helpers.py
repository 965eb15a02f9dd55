"""What the tests on meshes of CPU devices share."""

import functools
import re
import socket

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fa4
from jax_fa4._conformance import Verdict
from jax_fa4._conformance.judge import judge
from jax_fa4._conformance.runner import as_keywords, differentiable_names

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def make_mesh(kind, **sizes):
    types = {"auto": [AUTO] * 3, "explicit": [EXPLICIT] * 3, "mixed": [EXPLICIT, AUTO, AUTO]}[kind]
    shape, names = tuple(sizes.values()), tuple(sizes)
    return jax.make_mesh(shape, names, tuple(types[: len(sizes)]), devices=jax.devices("cpu"))


def specs_of(arrays, mesh, batch=None, rows=None, heads=None):
    """Every array sharded as a user would, wherever its size allows."""
    q_rows = (batch, rows)[4 - arrays["q"].ndim :]
    k_rows = (None, None) if "page_table" in arrays else (batch, rows)[4 - arrays["k"].ndim :]
    by_sequence = (batch,) if arrays["q"].ndim == 4 else ()
    wishes = {"sinks": (heads,), "segment_ids": q_rows, "key_ranges": q_rows}
    wishes |= dict.fromkeys(("bias", "mask"), (batch, heads, rows)[4 - arrays["q"].ndim :])
    wishes |= dict.fromkeys(["positions"], q_rows)
    wishes |= dict.fromkeys(("q", "dout", "dlse", "dq", "out", "lse"), (*q_rows, heads))
    wishes |= dict.fromkeys(("k", "v", "dk", "dv", "k_scale", "v_scale"), (*k_rows, heads))

    def spec(name, array):
        wish = wishes.get(name, () if name.startswith(("@", "dropout")) else by_sequence)
        wish = wish[len(wish) - array.ndim :] if name.endswith("scale") else wish
        return P(*(fitting(axes, size) for axes, size in zip(wish, array.shape, strict=False)))

    def fitting(axes, size):
        axes = (axes,) if isinstance(axes, str) else axes or ()
        return axes if size % np.prod([mesh.shape[axis] for axis in axes]) == 0 else None

    return {name: jax.tree.map(functools.partial(spec, name), x) for name, x in arrays.items()}


def place(arrays, mesh, specs):
    return jax.device_put(arrays, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def run_and_judge(call, function, arrays):
    """Checks the results against float64, and returns them with the compiled HLO."""
    compiled = function.lower(arrays).compile()
    results, verdict = compiled(arrays), Verdict()
    judge(call, jax.device_get(results), verdict)
    assert not verdict.faults
    assert "dout" not in arrays or "dq" in verdict.shares
    return results, compiled.as_text()


def collectives(hlo, *kinds):
    """The number of elements in each result of the collectives of these kinds."""
    results = re.findall(rf"= (.+?) (?:{'|'.join(kinds)})(?:-start)?\(", hlo)
    shapes = [dims for result in results for dims in re.findall(r"\w\[([\d,]*)\]", result)]
    return [int(np.prod([int(size) for size in dims.split(",") if size])) for dims in shapes]


def free_address():
    """Where a test's own processes can meet."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def with_options(call, **options):
    return call.but(options={**call.options, **options})


def _one_layout(function, arrays):
    pairs = ((f"{name}_q", f"{name}_k") for name in ("cu_seqlens", "seqused"))
    return function(arrays | {k: arrays[q] for q, k in pairs if q in arrays})


def with_shared_layout(call):
    """Queries and keys get the very same offsets and lengths, as in self-attention."""
    return call.but(through=_one_layout)


def step_with_split_tokens(call, mesh, backend=("xla", False), **axes):
    """Like `program`, with the call in a `shard_map` over `axes`, of which "rows" is one."""
    specs = specs_of(call.arrays, mesh, **axes)
    options = {**call.options, "backend": backend[0], "interpret": backend[1]}
    options |= {"context_axis": axes["rows"], "return_lse": True}

    def attend(arrays):
        return jax_fa4.attention(**as_keywords(arrays, options))

    def step(arrays):
        arrays = dict(arrays)
        given = {name: arrays.pop(f"d{name}") for name in ("out", "lse") if f"d{name}" in arrays}
        mapped = jax.shard_map(
            attend if call.through is None else functools.partial(call.through, attend),
            mesh=mesh,
            in_specs=({name: specs[name] for name in arrays},),
            out_specs=specs["q"],
            axis_names=set(axes.values()),
        )

        def of_primals(primals):
            results = dict(zip(("out", "lse"), mapped(arrays | primals), strict=True))
            return {name: results[name] for name in given}, results

        if not given:
            return of_primals({})[1]
        primals = {name: arrays[name] for name in differentiable_names(arrays)}
        _, pull_back, results = jax.vjp(of_primals, primals, has_aux=True)
        return results | {f"d{name}": x for name, x in pull_back(given)[0].items()}

    return jax.jit(step)
