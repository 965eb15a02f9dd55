"""Every fp8 code, through the widening of GPUs that have no instruction for it."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fa4._backends.choice import local_architecture
from jax_fa4._runtime import Target, run_kernel

KERNEL = pathlib.Path(__file__).parent / "kernels" / "widen_words.py"


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 2, 1, 3]], ids=["adjacent", "alternate"])
@pytest.mark.parametrize("wide", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("stored", [jnp.float8_e4m3fn, jnp.float8_e5m2])
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_every_code_keeps_its_value_in_every_byte_of_a_word(on_gpu, stored, wide, order):
    random = np.random.default_rng(0)
    words = np.stack([random.permutation(256) for _ in order], axis=1).astype(np.uint8).view(stored)
    results = run_kernel(
        KERNEL,
        Target(local_architecture() if on_gpu else "sm_80", interpret=not on_gpu),
        options={"alternate": order[1] == 2},
        inputs={"codes": jnp.asarray(words.ravel())},
        outputs={"wide": jax.ShapeDtypeStruct((words.size,), wide)},
    )
    np.testing.assert_array_equal(np.float32(results["wide"]), np.float32(words[:, order]).ravel())
