"""A pickled config may hold one of our functions, which a pickle records by module and name."""

import pickle

import pytest

import jax_fa4

MODULES_OF_THE_FIRST_RELEASE = {
    "attention": "jax_fa4._api",
    "check_metadata": "jax_fa4._api",
    "default_backend": "jax_fa4._backends.choice",
    "dot_product_attention": "jax_fa4._dense.dot_product",
    "export_checks": "jax_fa4._runtime.handler",
    "merge_attention": "jax_fa4._merge",
    "quantize_kv": "jax_fa4._quantize",
}


@pytest.mark.parametrize(("name", "module"), MODULES_OF_THE_FIRST_RELEASE.items())
def test_an_old_pickle_loads_and_a_new_one_names_no_private_module(name, module):
    function = getattr(jax_fa4, name)
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is function
    assert pickle.dumps(function, protocol=0).startswith(f"cjax_fa4\n{name}\n".encode())
