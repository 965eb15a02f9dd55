"""What `import jax_fa4.flax` does where Flax is missing, or does not fit the installed JAX."""

import subprocess
import sys

import jax
import pytest

LINEN_PROGRAM = """
import flax.linen, jax, jax.numpy as jnp, jax_fa4.flax
x = jnp.ones((1, 4, 16))
ours = jax_fa4.flax.LinenAttention(num_heads=2)
theirs = flax.linen.MultiHeadAttention(2, attention_fn=jax_fa4.flax.dot_product_attention)
variables = ours.init(jax.random.key(0), x)
y, sown = theirs.apply(variables, x, sow_weights=True, mutable="intermediates")
assert jnp.allclose(y, ours.apply(variables, x))
print(sown["intermediates"]["attention_weights"][0].shape)
"""


def run_without(module, program):
    """In a new process, where importing `module` fails."""
    code = f"import sys; sys.modules[{module!r}] = None\n{program}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_without_flax_only_the_flax_module_is_missing():
    result = run_without("flax", "import jax_fa4; print('ok'); jax_fa4.flax")
    assert result.stdout == "ok\n"
    assert 'jax_fa4.flax needs Flax: run `pip install ".[flax]"`' in result.stderr


@pytest.mark.smoke
def test_linen_needs_no_nnx():
    result = run_without("flax.nnx", LINEN_PROGRAM)
    assert result.stdout == "(1, 2, 4, 4)\n", result.stderr


@pytest.mark.parametrize("part", ["linen", "nnx"])
def test_a_flax_that_does_not_load_says_what_to_install(part):
    message = run_without(f"flax.{part}", "from jax_fa4.flax import Attention").stderr
    assert f"ImportError: flax.{part} of Flax" in message
    assert f'pip install --upgrade flax "jax<{jax.__version__}"' in message
