"""Restates the layouts of `run_kernel`'s arrays with what the peers must know when they compile."""

from cutlass import cute


def with_shape(array, *shape):
    order = tuple(reversed(range(len(shape))))
    return cute.make_tensor(array.iterator, cute.make_ordered_layout(shape, order=order))


def by_heads(array, heads, head_dim):
    """[batch, tokens, heads, head_dim], with the last two constant."""
    return with_shape(array, *array.shape[:2], heads, head_dim)


def in_vectors(array, width):
    """The last axis is a multiple of `width`."""
    return with_shape(array, *array.shape[:-1], cute.assume(array.shape[-1], width))
