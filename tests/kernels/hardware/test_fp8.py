"""Every fp8 code, through every form of the widening."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._backends.choice import local_architecture
from jax_fa4._runtime import Target, run_kernel
from tests.places import skip_without_hoppers_instructions

KERNEL = pathlib.Path(__file__).parent / "kernels" / "widen_words.py"


@pytest.mark.parametrize("wide", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("stored", [jnp.float8_e4m3fn, jnp.float8_e5m2])
@pytest.mark.parametrize("place", ["sm_90a", "sm_100a", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_every_code_keeps_its_value_in_every_byte_of_a_word(place, stored, wide):
    if place == "gpu":
        skip_without_hoppers_instructions()
    target = Target(local_architecture(), False) if place == "gpu" else Target(place, True)
    shuffled = np.random.default_rng(0).permutation(256).astype(np.uint8)
    codes = np.concatenate([np.roll(shuffled, byte) for byte in range(4)]).view(stored)
    results = run_kernel(
        KERNEL,
        target,
        options={"blackwell": target.arch != "sm_90a", "words": len(codes) // 4},
        inputs={"codes": jnp.asarray(codes)},
        outputs=dict.fromkeys(["adjacent", "alternate"], jax.ShapeDtypeStruct(codes.shape, wide)),
    )
    for name, order in ("adjacent", [0, 1, 2, 3]), ("alternate", [0, 2, 1, 3]):
        wanted = codes.reshape(-1, 4)[:, order].ravel().astype(np.float32)
        numbers = ~np.isnan(wanted)
        got = np.asarray(results[name]).astype(np.float32)
        np.testing.assert_array_equal(got, wanted)
        np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(wanted[numbers]))
