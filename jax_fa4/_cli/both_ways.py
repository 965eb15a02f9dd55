"""On Blackwell, the commands run the backward both without CTA pairs and with them."""

from __future__ import annotations

from typing import NamedTuple

from jax_fa4._backends import cta_pairs
from jax_fa4._backends.registry import BACKENDS
from jax_fa4._cli import UsageError
from jax_fa4._conformance import CASES
from jax_fa4._runtime import toolkit

FLAG_HELP = (
    "Run the Blackwell backward both without CTA pairs and with them, where it can do either. "
    f"The default is to do so on a Blackwell GPU, unless {cta_pairs.VARIABLE} is set."
)


class Trial(NamedTuple):
    """A conformance case, under a setting of `cta_pairs`."""

    case: str
    pairs: bool | None = None

    @property
    def name(self) -> str:
        return f"{self.case} in pairs" if self.pairs else self.case

    def is_redundant(self) -> bool:
        """Whether the case runs the same kernels without pairs."""
        return bool(self.pairs) and not any(
            "dq" in call.result_names
            and call.arrays["q"].dtype.itemsize == 2
            and cta_pairs.is_a_choice(call.arrays["q"].shape[-1], call.arrays["v"].shape[-1])
            for call in CASES[self.case].calls()
        )


def settings(flag: bool | None, backend: str = "auto") -> tuple[bool | None, ...]:
    """Those to run in turn. Pairs go last, as they have the most ways to hang."""
    try:
        is_set = cta_pairs.setting() is not None
    except ValueError as error:
        raise UsageError(error) from error
    if flag and backend not in ("auto", "sm100"):
        raise UsageError(f"--both_ways is for the sm100 backend, and {backend} has no CTA pairs")
    if flag is None and not is_set and backend in ("auto", "sm100"):
        flag = toolkit.driver_architecture() in BACKENDS["sm100"].architectures
    return (False, True) if flag else (None,)
