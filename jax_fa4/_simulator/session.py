"""The simulator's settings, and what it can tell about the kernels that it ran."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax_fa4._simulator.extension import load_native

_MOST_SMS = 1024


@dataclasses.dataclass(frozen=True)
class Event:
    """A traced instruction, or a run of like ones with no synchronisation between them."""

    number: int  # In the order of execution.
    opcode: str
    line: int
    launch: int
    cluster: int
    block: int
    warp: int
    column: int  # The first tensor memory column that it loads, stores or accumulates in, or -1.
    agent: int = dataclasses.field(repr=False)
    epoch: int = dataclasses.field(repr=False)
    known: tuple[int, ...] = dataclasses.field(repr=False)

    def happens_before(self, other: Event) -> bool:
        """Whether the kernel's synchronisation makes this finish before `other` starts."""
        if self.launch != other.launch:
            return self.launch < other.launch
        if self.cluster != other.cluster or self.number >= other.number:
            return False
        return self.agent < len(other.known) and other.known[self.agent] >= self.epoch

    def may_overlap(self, other: Event) -> bool:
        return not self.happens_before(other) and not other.happens_before(self)


class Launch(NamedTuple):
    """A launch, as the kernel's host launcher made it."""

    kernel: str
    blocks: tuple[int, int, int]
    threads: tuple[int, int, int]
    cluster: tuple[int, int, int]
    dynamic_shared_bytes: int
    parameters: list[bytes]


class Work(NamedTuple):
    """What the units of all SMs had to do."""

    tensor_flops: int = 0  # Of tcgen05 MMAs.
    special_functions: int = 0  # One for each lane.
    shared_bytes: int = 0  # Each instruction's, in whole rows of banks, as if none conflicted.


@dataclasses.dataclass
class Report:
    """Filled in when its session ends."""

    instructions: int = 0  # One for each warp that executed one.
    work: Work = dataclasses.field(default_factory=Work)
    forms: set[str] = dataclasses.field(default_factory=set)  # Of tcgen05 instructions.
    launches: list[Launch] = dataclasses.field(default_factory=list)
    events: list[Event] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Settings:
    sm_count: int
    seed: int
    relax: Sequence[str]
    trace: Sequence[str] = ()
    keeps_reports: bool = False

    def apply(self) -> None:
        native = load_native()
        rules = native.RULES
        if not 1 <= self.sm_count <= _MOST_SMS:
            raise ValueError(f"the simulator can have 1 to {_MOST_SMS} SMs, not {self.sm_count}")
        if not 0 <= self.seed < 2**64:
            raise ValueError(f"the simulator's seed must be in [0, 2^64), not {self.seed}")
        if unknown := sorted(set(self.relax) - set(rules)):
            raise ValueError(f"the simulator has no rule {unknown[0]!r}; it has {', '.join(rules)}")
        relaxed = sum(1 << bit for bit, rule in enumerate(rules) if rule in self.relax)
        native.configure(self.sm_count, self.seed, relaxed, self.keeps_reports, self.trace)


def _integer_variable(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text)


_settings = [
    _Settings(
        sm_count=_integer_variable("JAX_FA4_SIM_SMS", 3),
        seed=_integer_variable("JAX_FA4_SIM_SEED", 0),
        relax=os.environ.get("JAX_FA4_SIM_RELAX", "").replace(",", " ").split(),
    )
]


@functools.cache
def start() -> None:
    """Not on import, which has to work on processors that cannot run the simulator."""
    _settings[-1].apply()


@contextlib.contextmanager
def session(
    *,
    sm_count: int | None = None,
    seed: int | None = None,
    relax: Sequence[str] | None = None,
    trace: Sequence[str] | None = None,
) -> Iterator[Report]:
    """Changes the settings of the whole process, and reports on the kernels that run meanwhile.

    Settings act when a kernel runs, not when it is traced, so wait for results inside the block.

    Args:
      sm_count: the SM count that launchers see, and the number of CTAs that run at once.
      seed: 0 runs the warps in turn; any other value runs them in a random order.
      relax: the rules that are not enforced.
      trace: prefixes of the opcodes to record as events, such as "tcgen05.mma" and "ex2".
    """
    given: dict[str, Any] = {"sm_count": sm_count, "seed": seed, "relax": relax, "trace": trace}
    changes = {name: value for name, value in given.items() if value is not None}
    settings = dataclasses.replace(_settings[-1], keeps_reports=True, **changes)
    settings.apply()
    _settings.append(settings)
    native = load_native()
    native.take_report()
    report = Report()
    try:
        yield report
    finally:
        _settings.pop()
        _settings[-1].apply()
        report.instructions, report.forms, events, launches, work = native.take_report()
        report.work = Work(*work)
        report.launches = [Launch(*fields) for fields in launches]
        report.events = [Event(number, *fields) for number, fields in enumerate(events)]
