"""What the roles of the MLA kernel share: its shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32, Numeric

from jax_fa4._core.split_kv import DecodeConfig
from jax_fa4._core.tiles import PANEL_COLUMNS
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.pipeline import Pipeline
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory, SharedTile

VALUE_WARPGROUPS = 2
_STAGES = 3  # one each for loading, for Q K' and for P V
_HELD_PANELS = 6  # of Q, in registers
_WORK_STAGES = 2
_RECORD_BYTES = 16
_NORMALISERS = (wgmma.ROWS + 2) * _RECORD_BYTES  # their offset in a `Work`
_WORK_BYTES = _NORMALISERS + 4 * wgmma.ROWS


class Keys(NamedTuple):
    """Those of one partial result. After the split's last, there are none."""

    start: Value
    end: Value
    full_start: Value  # every real row sees all of [full_start, full_end)
    full_end: Value


class Row(NamedTuple):
    """One query and head."""

    start: Value  # the keys that it sees
    end: Value
    source: Value  # its index among the rows times heads of q, or -1 if it is not real
    target: Value  # the same among the partials


class Work(NamedTuple):
    """A partial result's `Row`s, its `Keys`, whether those are all, and its rows' normalisers."""

    address: Value

    def place(self, row: Value = wgmma.ROWS) -> Value:
        return self.address + row * _RECORD_BYTES

    def keys(self) -> Keys:
        return Keys(*ptx.load("shared", self.place(), Int32, 4))

    def is_whole_tile(self) -> Value:
        return ptx.load("shared", self.place(wgmma.ROWS + 1), Int32)[0] != 0

    def write_keys(self, keys: Keys, is_whole_tile: Value = False) -> None:
        ptx.elected(f"st.shared.v4.b32 [$0], {ptx.operands(1, 4)};", self.place(), *keys)
        ptx.elected("st.shared.b32 [$0], $1;", self.place(wgmma.ROWS + 1), Int32(is_whole_tile))

    @property
    def normalisers(self) -> Value:
        return self.address + _NORMALISERS

    def rows_of(self, warp: Value) -> list[Row]:
        places = map(self.place, wgmma.thread_rows(warp))
        return [Row(*ptx.load("shared", place, Int32, 4)) for place in places]


@dataclass(frozen=True)
class Storage:
    k: SharedTile
    p: SharedTile  # with K's stages
    q_rest: SharedTile  # the panels of Q that do not stay in registers
    factors: Value  # float32 [stages, rows]: what rescales O before that stage's P V
    records: Value
    k_pipeline: Pipeline
    p_pipeline: Pipeline  # with K's stages. Its empty barriers are unused
    work_pipeline: Pipeline

    @classmethod
    def allocate(cls, memory: SharedMemory, config: DecodeConfig, dtype: type[Numeric]) -> Storage:
        assert config.key_width - config.value_width == PANEL_COLUMNS
        return cls(
            k=memory.tile(config.keys, config.key_width, dtype, _STAGES),
            p=memory.tile(wgmma.ROWS, PANEL_COLUMNS, dtype, _STAGES),
            q_rest=memory.tile(wgmma.ROWS, config.key_width - _HELD_PANELS * PANEL_COLUMNS, dtype),
            factors=memory.reserve(_STAGES * wgmma.ROWS * 4),
            records=memory.reserve(_WORK_STAGES * _WORK_BYTES),
            k_pipeline=memory.pipeline(_STAGES, 1, VALUE_WARPGROUPS * wgmma.WARPS),
            p_pipeline=memory.pipeline(_STAGES, wgmma.WARPS, 1),
            work_pipeline=memory.pipeline(_WORK_STAGES, 1, (1 + VALUE_WARPGROUPS) * wgmma.WARPS),
        )

    def factors_of(self, stage: Value) -> Value:
        return self.factors + stage * (4 * wgmma.ROWS)

    def work(self, stage: Value) -> Work:
        return Work(self.records + stage * _WORK_BYTES)
