"""Wrote data/, in a checkout of the release fe1fb4a, with JAX 0.10.2 and Flax 0.12.8:

    cd RELEASE && python THIS_FILE FOLDER

Users hold files and programs like these, so never rewrite one in data/: add another beside it.
v1_both_layers.msgpack is older, and holds its own input and result.
"""

import ast
import inspect
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, "")  # the release in the current folder

import jax
import jax.numpy as jnp
import numpy as np
import samples
import signatures
from flax import serialization

import jax_fa4.flax

COMMANDS = ["jax_fa4 info", "jax_fa4 check", "jax_fa4 bench"]
SOURCES = sorted([*Path("examples").rglob("*.py"), *Path("benchmarks").rglob("*.py")])


def module_name(source):
    return ".".join(source.with_suffix("").parts)


def defined_names(source):
    for statement in ast.parse(source.read_text()).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign):
            targets = (node for target in statement.targets for node in ast.walk(target))
            yield from (node.id for node in targets if isinstance(node, ast.Name))


def members(module, names):
    for name in (name for name in names if not name.startswith("_")):
        value = signatures.find(module, name)
        yield name, describe(value)
        if inspect.isclass(value) and value.__module__ == module:
            for member in vars(value).keys() - signatures.LINEN_ATTRIBUTES:
                if member == "__call__" or not member.startswith("_"):
                    yield f"{name}.{member}", describe(getattr(value, member))


def describe(value):
    module = getattr(value, "__module__", None) or ""
    if callable(value) and module.startswith(("jax_fa4", "examples", "benchmarks")):
        return signatures.to_text(signatures.own_parameters_of(value))
    return signatures.ATTRIBUTE


def all_signatures():
    names = {module.__name__: module.__all__ for module in (jax_fa4, jax_fa4.flax)}
    names |= {module_name(source): list(defined_names(source)) for source in SOURCES}
    return {module: dict(sorted(members(module, each))) for module, each in names.items() if each}


def all_flags():
    with_flags = (source for source in SOURCES if re.search("absl|argparse", source.read_text()))
    script = Path(__file__).with_name("command_lines.py")
    arguments = [*COMMANDS, *map(module_name, with_flags)]
    return json.loads(subprocess.check_output([sys.executable, script, *arguments]))


def write_cache(folder, kind):
    """Sequence 0 holds 17 tokens, 1 holds 3 and has overflowed. Token t has V = t % 4 and K = 1."""
    cache = samples.empty_cache(kind)._replace(page_table=jnp.array([[2, 0], [1, -1]]))
    v = np.broadcast_to(np.arange(17.0)[:, None, None] % 4, (2, 17, 1, 16))
    cache = cache.append(np.ones_like(v), v, seqused=[17, 3])
    cache = cache._replace(overflowed=jnp.array([False, True]))
    cache.save(folder / f"v1_{kind}.npz")
    (folder / f"v1_{kind}.pickle").write_bytes(pickle.dumps(cache))
    (folder / f"v1_{kind}.msgpack").write_bytes(serialization.to_bytes(cache))
    out, lse = samples.cache_step(cache)
    return {"digest": samples.digest(cache), "out": listed(out), "lse": listed(lse)}


def write_linen(folder, dtype):
    """Weights, and the cache after prompts of 6 and 3 tokens."""
    layer = samples.linen_layer(dtype)
    variables = layer.init(jax.random.key(0), samples.wave(2, 10, 16))
    variables["params"] = weights_like(variables["params"])
    variables |= samples.linen_step(layer, variables, samples.wave(2, 6, 16), **prompts())[1]
    (folder / f"v1_linen_{dtype}.msgpack").write_bytes(serialization.to_bytes(variables))
    out, _ = samples.linen_step(layer, variables, samples.wave(2, 1, 16))
    return {"digest": samples.digest(variables), "out": listed(out)}


def write_nnx(folder, dtype):
    layer = samples.nnx_layer(dtype)
    weights = {name: x for name, x in samples.nnx_state(layer).items() if "cache" not in name}
    samples.nnx_restore(layer, weights_like(weights))
    samples.nnx_step(layer, samples.wave(2, 6, 16), **prompts())
    state = samples.nnx_state(layer)
    (folder / f"v1_nnx_{dtype}.msgpack").write_bytes(serialization.to_bytes(state))
    out = samples.nnx_step(layer, samples.wave(2, 1, 16))
    return {"digest": samples.digest(state), "out": listed(out)}


def prompts():
    return {"seqused_q": np.array([6, 3])}


def weights_like(tree):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(random.normal(0, 0.5, x.shape), x.dtype), tree)


def listed(x):
    return np.asarray(x, float).round(5).ravel().tolist()


def write_json(file, sections):
    """One line for each entry of each section."""

    def section(entries):
        return ",".join(f"\n  {json.dumps(name)}: {json.dumps(x)}" for name, x in entries.items())

    body = ",\n".join(f' "{name}": {{{section(entries)}\n }}' for name, entries in sections.items())
    file.write_text(f"{{\n{body}\n}}\n")


def main(folder):
    results = {kind: write_cache(folder, kind) for kind in samples.CACHES}
    for dtype in samples.LAYER_CACHES:
        results[f"linen_{dtype}"] = write_linen(folder, dtype)
        results[f"nnx_{dtype}"] = write_nnx(folder, dtype)
    write_json(folder / "v1_results.json", results)
    write_json(folder / "v1_signatures.json", all_signatures())
    write_json(folder / "v1_flags.json", all_flags())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
