"""Which backend a program gets, what it compiles, and how it is exported. No GPU is needed."""

import functools
import itertools
import re
import subprocess
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fa4
from jax_fa4._backends import choice, dispatch
from jax_fa4._backends.registry import ARCHITECTURES, BACKENDS
from jax_fa4._core.problem import Pass, Problem
from jax_fa4._core.variant import Target
from jax_fa4._runtime import cache, toolkit

X = jax.ShapeDtypeStruct((2, 256, 2, 64), jnp.bfloat16)


@pytest.fixture(autouse=True)
def machine_without_a_gpu(monkeypatch):
    monkeypatch.delenv("JAX_FA4_ARCH", raising=False)
    monkeypatch.setattr(toolkit, "gpu_architecture", lambda: None)
    choice.warn_of_fallback.cache_clear()


def lower(function, *arguments, platform="cuda"):
    fresh = jax.jit(functools.partial(function))  # JAX keeps lowerings, whatever the environment
    return fresh.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def forward(**keywords):
    return lambda x: jax_fa4.attention(x, x, x, **keywords)


def step(**keywords):
    return jax.grad(lambda x: forward(**keywords)(x).sum())


def architectures(text):
    return set(re.findall(r'arch = "(\w+)"', text))


def kernels(text):
    return re.findall(r'object_code = .*? symbol = "(\w+)"', text)


@pytest.mark.parametrize(
    ("backend", "variable", "gpu", "arch"),
    [
        ("sm90", None, None, "sm_90a"),
        ("sm100", None, None, "sm_100a"),
        ("auto", "sm_90a", None, "sm_90a"),
        ("auto", None, "sm_100a", "sm_100a"),
        ("auto", "sm_100a", "sm_90a", "sm_100a"),
        pytest.param("sm100", "sm_103a", None, "sm_103a", marks=pytest.mark.verify),
        ("auto", None, "sm_75", None),
        ("xla", None, None, None),
    ],
)
def test_backend_for_cuda(backend, variable, gpu, arch, monkeypatch):
    monkeypatch.setattr(toolkit, "gpu_architecture", lambda: gpu)
    monkeypatch.setenv("JAX_FA4_ARCH", variable or "")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "jax_fa4")
        assert architectures(lower(step(backend=backend), X)) == {arch} - {None}


@pytest.mark.parametrize("platform", ["cpu", "tpu", "rocm"])
def test_other_platforms_take_xla(platform, monkeypatch):
    monkeypatch.setenv("JAX_FA4_ARCH", "sm_90a")
    assert "jax_fa4_launch" not in lower(forward(), X, platform=platform)


@pytest.mark.parametrize(
    ("backend", "variable", "gpu", "platform", "message"),
    [
        ("auto", "", None, "cuda", "no GPU to ask.*JAX_FA4_ARCH"),
        ("auto", "sm_75", None, "cuda", "JAX_FA4_ARCH is 'sm_75'; it must be one of"),
        ("sm90", "sm_100a", None, "cuda", "runs on sm_90a, but JAX_FA4_ARCH is sm_100a"),
        ("sm100", "", "sm_90a", "cuda", "runs on sm_100a or sm_103a, but .* GPU is sm_90a"),
        ("sm80", "", "sm_75", "cuda", "runs on sm_80 or .* GPU is sm_75"),
        ("sm90", "", None, "cpu", "needs an NVIDIA GPU.*interpret=True"),
    ],
)
def test_a_backend_that_cannot_run_raises(backend, variable, gpu, platform, message, monkeypatch):
    monkeypatch.setattr(toolkit, "gpu_architecture", lambda: gpu)
    monkeypatch.setenv("JAX_FA4_ARCH", variable)
    with pytest.raises(ValueError, match=message):
        lower(forward(backend=backend), X, platform=platform)


def chosen(direction, dtype, dim):
    operands = dict.fromkeys("qkv", jax.ShapeDtypeStruct((9, 1, dim), dtype))
    return choice.choose_target(direction, Problem(1.0), operands, "cuda")


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_no_call_up_to_head_dim_512_leaves_the_kernels(arch, monkeypatch):
    monkeypatch.setattr(toolkit, "gpu_architecture", lambda: arch)
    own, widest = {"sm_9": ("sm90", 512), "sm_10": ("sm100", 256)}.get(arch[:-2], ("sm80", 512))
    dtypes = jnp.bfloat16, jnp.float16, jnp.float32
    for direction, dtype, dim in itertools.product(Pass, dtypes, [1, 60, 256, 257, 512]):
        wanted = own if dtype != jnp.float32 and dim <= widest else "sm80"
        assert chosen(direction, dtype, dim) == Target(arch, backend=wanted)


@pytest.mark.parametrize(
    ("capability", "arch"),
    [
        ("8.0", "sm_80"),
        ("8.9", "sm_89"),
        ("9.0", "sm_90a"),
        ("10.3", "sm_103a"),
        ("12.0", "sm_120"),
    ],
)
def test_a_gpu_is_known_by_its_compute_capability(capability, arch, monkeypatch):
    monkeypatch.undo()
    gpu = types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [gpu])
    assert choice.local_architecture() == arch


def test_without_the_dsl_what_sm80_would_take_still_runs(monkeypatch):
    monkeypatch.setattr(toolkit, "gpu_architecture", lambda: "sm_89")
    monkeypatch.setattr(toolkit, "runtime_library", lambda: None)
    with pytest.warns(UserWarning, match=r'"xla" backend.*install jax-fa4\[cuda13\]'):
        assert chosen(Pass.FORWARD, jnp.bfloat16, 64).backend == "xla"


@pytest.mark.verify
def test_auto_lowers_the_sm80_kernels_on_an_a100(monkeypatch):
    monkeypatch.setattr(toolkit, "gpu_architecture", lambda: "sm_80")
    text = lower(step(), X.update(shape=(2, 256, 2, 128)))
    assert architectures(text) == {"sm_80"}
    assert sum(symbol.startswith("sm80_") for symbol in kernels(text)) == 2


def test_a_gpu_that_falls_back_warns_once(monkeypatch):
    monkeypatch.setenv("JAX_FA4_ARCH", "sm_100a")
    x = X.update(shape=(1, 8, 1, 640))
    with pytest.warns(UserWarning, match='"xla" backend.*head dim of q and k is 640') as caught:
        texts = [lower(step(causal=causal), x) for causal in (True, False)]
    assert sum("jax_fa4" in str(warning.message) for warning in caught) == 1
    assert not any(map(kernels, texts))


def test_each_pass_falls_back_on_its_own(monkeypatch):
    monkeypatch.setenv("JAX_FA4_ARCH", "sm_90a")
    obstacles = {Pass.BACKWARD: "a test"}
    for backend in BACKENDS["sm90"], BACKENDS["sm80"]:
        monkeypatch.setattr(backend, "obstacle", lambda direction, *_: obstacles.get(direction))
    x = X.update(shape=(1, 200, 1, 64))
    with pytest.warns(UserWarning, match="a test"):
        assert kernels(lower(step(), x)) == kernels(lower(forward(), x)) != []
    with pytest.raises(ValueError, match='backend="sm90" cannot run this call: a test'):
        jax.eval_shape(step(backend="sm90"), x)


def test_flattening_adds_no_pass_over_the_large_arrays():
    def loss(q, k, v, offsets, used, ids):
        layout = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "seqused_q": used}
        return jax_fa4.attention(q, k, v, **layout, segment_ids=ids, backend="sm90")

    def pull_back(q, k, v, dout, *metadata):
        return jax.vjp(lambda *qkv: loss(*qkv, *metadata), q, k, v)[1](dout)

    metadata = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((2, 4), (2, 3), (2, 256))]
    text = lower(jax.vmap(pull_back), X, X, X, X, *metadata)
    touching = set(re.findall(r"= stablehlo\.(\w+).*x64xbf16>", text))
    assert touching == {"reshape", "custom_call"}


def test_layouts_masks_and_sizes_share_their_kernels():
    """Unless they are short enough for other tiles."""
    x, ids, offsets = X.update(shape=(2, 3072, 2, 64)), np.zeros((2, 3072), int), [0, 100, 3000]
    packed = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    programs = [
        lower(step(backend="sm90"), x),
        lower(step(backend="sm90", causal=True, segment_ids=ids, scale=0.3), x),
        lower(
            step(backend="sm90", window_size=(999, 999), **packed), X.update(shape=(3000, 3, 60))
        ),
    ]
    assert len({frozenset(kernels(text)) for text in programs}) == 1


def test_a_head_that_is_no_multiple_of_16_has_its_own_forward_kernel_only():
    whole, short = (
        set(kernels(lower(step(backend="sm90"), X.update(shape=(2, 3072, 2, dim)))))
        for dim in (64, 56)
    )
    assert [name.split("_sm_90a")[0] for name in short - whole] == ["sm90_forward"]


def test_without_the_compiler_the_kernels_of_one_length_serve_all(monkeypatch, tmp_path, caplog):
    long, short = (X.update(shape=(2, length, 2, 64)) for length in (3072, 160))
    cached = set(kernels(lower(step(backend="sm90"), long)))
    loaded = {(tmp_path, x.symbol): x for x in cache.loaded_kernels() if x.symbol in cached}
    monkeypatch.setenv("JAX_FA4_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_loaded", loaded)
    monkeypatch.delattr("jax_fa4._kernels.compiler", raising=False)
    monkeypatch.setitem(sys.modules, "jax_fa4._kernels.compiler", None)
    jax.clear_caches()
    assert set(kernels(lower(step(backend="sm90"), short))) == cached
    assert caplog.text.count("lacks the fastest tiles") == len(Pass)
    with pytest.raises(RuntimeError, match="is not in the cache"):
        lower(step(backend="sm90", softcap=30.0), short)


def test_equal_layers_and_new_values_are_lowered_once(monkeypatch):
    lowered, run_pass = [], dispatch.run_pass
    monkeypatch.setattr(dispatch, "run_pass", lambda *x: lowered.append(x) or run_pass(*x))
    cache = np.ones((1, 48, 1, 16), jnp.float8_e4m3fn)

    def layer(x, length, scale):
        return jax_fa4.attention(x, cache, cache, seqused_k=[length], v_scale=scale, backend="xla")

    x = jnp.ones((1, 1, 1, 16), jnp.bfloat16)
    for length in range(1, 49):
        assert np.asarray(layer(x, length, float(length)))[0, 0, 0, 0] == length
    assert len(lowered) == 1
    lower(lambda x, n: functools.reduce(lambda x, _: layer(x, n, 1.0), range(12), x), x, 3)
    assert len(lowered) == 2


def layers(count, backend, shapes_differ=False):
    def loss(x):
        for i in range(1, count + 1):
            x = x[:, :-1] if shapes_differ else x
            x = jax_fa4.attention(x, x, x, scale=1 / i, window_size=(i, 0), backend=backend)
        return x.sum()

    return jax.grad(loss)


@pytest.mark.parametrize("backend", ["sm90", "xla"])
def test_layers_with_their_own_scale_and_window_share_their_code(backend):
    one, twelve = (lower(layers(count, backend), X) for count in (1, 12))
    assert twelve.count("object_code") == one.count("object_code") == 3 * (backend == "sm90")
    assert twelve.count("stablehlo.reduce") == one.count("stablehlo.reduce")  # plans and loops


def test_layers_with_their_own_shapes_share_their_kernels_objects():
    assert lower(layers(2, "sm90", shapes_differ=True), X).count("object_code") == 3


@pytest.mark.verify
def test_each_compiled_option_has_its_own_kernel_in_any_process():
    script = """if True:
        import re, sys, jax, jax.numpy as jnp, jax_fa4
        options = {"plain": {}, "softcap": {"softcap": 9.0}, "sinks": {"sinks": [0.0]}, "half": {}}
        for name in sys.argv[1:]:
            x = jax.ShapeDtypeStruct((256, 1, 64), jnp.float16 if name == "half" else jnp.bfloat16)
            call = jax.jit(lambda x: jax_fa4.attention(x, x, x, backend="sm90", **options[name]))
            text = call.trace(x).lower(lowering_platforms=("cuda",)).as_text()
            print(name, *re.findall(r'symbol = "(\\w+)"', text))
    """
    names = ["plain", "softcap", "sinks", "half"]
    one_way, other_way = (run_python(script, *order).splitlines() for order in (names, names[::-1]))
    assert one_way == other_way[::-1]
    assert len({line.split(maxsplit=1)[1] for line in one_way}) == len(names)


def run_python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


RELOAD = """if True:
    import pathlib, sys, jax, jax.numpy as jnp, numpy as np, jax_fa4
    folder = pathlib.Path(sys.argv[1])
    exported = jax.export.deserialize(bytearray((folder / "step").read_bytes()))
    results = exported.call(jnp.bfloat16(np.load(folder / "x.npy")))
    np.save(folder / "gradient.npy", np.float32(results))
"""


@pytest.mark.parametrize("backend", ["xla", pytest.param("auto", marks=pytest.mark.gpu)])
def test_an_export_runs_in_a_new_process(backend, tmp_path, monkeypatch):
    monkeypatch.undo()
    x = jnp.bfloat16(np.random.default_rng(0).standard_normal(X.shape))
    function = jax.jit(step(backend=backend, causal=True, deterministic=True, seqused_k=[256, 99]))
    exported = jax.export.export(function, disabled_checks=jax_fa4.export_checks())(x)
    assert bool(kernels(exported.mlir_module())) == (backend == "auto")
    (tmp_path / "step").write_bytes(exported.serialize())
    np.save(tmp_path / "x.npy", np.float32(x))
    run_python(RELOAD, tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "gradient.npy"), np.float32(function(x)))


def test_one_export_holds_kernels_for_cuda_and_xla_for_the_cpu(monkeypatch):
    monkeypatch.setenv("JAX_FA4_ARCH", "sm_100a")
    options = {"platforms": ("cpu", "cuda"), "disabled_checks": jax_fa4.export_checks()}
    exported = jax.export.export(jax.jit(forward()), **options)(X)
    reloaded = jax.export.deserialize(exported.serialize())
    assert architectures(reloaded.mlir_module()) == {"sm_100a"}
    ones = jax.device_put(np.ones(X.shape, X.dtype), jax.devices("cpu")[0])
    np.testing.assert_array_equal(reloaded.call(ones), ones)


def test_short_sequences_do_not_take_a_tile_of_scratch_each():
    x = jax.ShapeDtypeStruct((4096, 2, 64), jnp.bfloat16)
    offsets = np.arange(0, 4097, 16)
    text = lower(step(backend="sm90", cu_seqlens_q=offsets, cu_seqlens_k=offsets), x)
    shapes = re.findall(r"tensor<([\dx]+)xf32>", text)
    largest = max(np.prod([int(n) for n in shape.split("x")]) for shape in shapes)
    assert x.size < largest < 1.5 * x.size  # the sum of dQ


def sharded_by_batch(axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    return X.update(sharding=jax.NamedSharding(mesh, jax.P("data")))


def test_export_on_an_auto_mesh_says_what_to_do():
    with pytest.raises(ValueError, match="cannot be exported for 2 devices.*Explicit"):
        jax.export.export(jax.jit(forward()))(sharded_by_batch(jax.sharding.AxisType.Auto))


def test_export_on_an_explicit_mesh():
    x = sharded_by_batch(jax.sharding.AxisType.Explicit)
    options = {"platforms": ("cuda",), "disabled_checks": jax_fa4.export_checks()}
    exported = jax.export.export(jax.jit(step(backend="sm100")), **options)(x)
    assert exported.nr_devices == 2
    assert "tensor<256x2x64xbf16>" in jax.export.deserialize(exported.serialize()).mlir_module()
