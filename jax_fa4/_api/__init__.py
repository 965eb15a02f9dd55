"""The entry points. They check a call, and hand it down as a `Problem` and its operands."""

from jax_fa4._api.call import attention, check_metadata

__all__ = ["attention", "check_metadata"]
