"""The Blackwell backward kernel: its launch, its loads, and the order of its five products.

It is persistent. A work item is 128 keys, whose dK and dV stay in tensor memory while the query
tiles that see them go by (`backward_steps`). Each step also yields a part of a dQ, and the items
sum those in turns (`records.Contributor`), so no kernel runs after this one. Keys are the rows of S, P, dP
and dS, which lets P and dS feed their products from tensor memory:

    S = K Q'     dP = V dO'     dV += P dO     dK += dS Q     dQ = dS' K

    warps       role
    0           claims work items
    1           loads K and V, and each step's Q, notes and dO
    2           starts the products
    3           writes dQ, dK and dV (`backward_results`)
    4-7         drain them from tensor memory (`backward_results`)
    8-15        S to P, and dP to dS (`backward_elementwise`)

    pipeline                a stage is          filled by       emptied by
    keys_values         K or V              TMA             the item's last dQ (K) or dP (V)
    queries             Q and the notes     TMA             dK and elementwise
    cotangents          dO                  TMA             dV
    scores              S                   its product     elementwise, once S is in registers
    weight_gradients    dP, then P and dS   dP's product    dK
    weights             P                   elementwise
    score_gradients     dS                  elementwise
    query_gradients     dQ                  its product     drain
    key_gradients       dV or dK            the last step   drain
    staged              a piece of those    drain           write

S and dQ take turns in one region of tensor memory, and P and dS replace dP in another:

    tensor cores    | dP(t) |  dV(t) | S(t+1) | dK(t) | dQ(t) | dP(t+1) |  dV(t+1) | S(t+2) | ...
    elementwise     ... P(t) | dS(t)          | load S, P(t+1)           | dS(t+1)          | ...
    drain           | dQ(t-1)        |                        | dQ(t)              |

The ISA does not order products with different accumulators, so one that overwrites an operand of
another has to wait for it. Here that is only dP after dK, and dQ runs during the wait.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32

from jax_fa4._kernels.common import backward_arguments, score_hook
from jax_fa4._kernels.common.backward_arguments import Arguments
from jax_fa4._kernels.common.query_blocks import QueryBlock
from jax_fa4._kernels.common.scheduler import WorkTile
from jax_fa4._kernels.hardware import ptx, tcgen05, tma, tmem
from jax_fa4._kernels.hardware.pipeline import PipelineState
from jax_fa4._kernels.hardware.ptx import Value
from jax_fa4._kernels.hardware.shared_memory import SharedMemory
from jax_fa4._kernels.sm100.backward import masks
from jax_fa4._kernels.sm100.backward.config import (
    CONTROL_REGISTERS,
    ELEMENTWISE_REGISTERS,
    TILE,
    BackwardConfig,
)
from jax_fa4._kernels.sm100.backward.elementwise import Elementwise
from jax_fa4._kernels.sm100.backward.epilogue import DK, DV, Drain, Writer
from jax_fa4._kernels.sm100.backward.storage import (
    ALL_WARPS,
    HALF,
    HALVES,
    STATISTICS_BYTES,
    WARPS,
    Accumulators,
    Storage,
)

_SCHEDULE_WARP, _LOAD_WARP, _MMA_WARP = range(3)
_DRAIN_WARPGROUP, _ELEMENTWISE_WARPGROUP = 1, 2


def launch(stream: CUstream, sm_count: Int32, *, config: BackwardConfig, **given: Value) -> None:
    box_rows = dict.fromkeys(["q", "k", "v", "dout", "dq", "dk", "dv"], TILE)
    arguments = backward_arguments.describe(given, box_rows)
    dtype, memory = given["q"].element_type, SharedMemory()
    Storage.allocate(memory, config, dtype)
    attention_backward(arguments, config, dtype).launch(
        grid=(sm_count, 1, 1),
        block=(32 * ALL_WARPS, 1, 1),
        smem=memory.size,
        stream=stream,
        min_blocks_per_mp=1,
    )


@cute.kernel
def attention_backward(arguments: Arguments, config: Constexpr, dtype: Constexpr) -> None:
    memory = SharedMemory.of_kernel()
    storage = Storage.allocate(memory, config, dtype)
    warp = ptx.warp()
    if warp == _MMA_WARP:
        tmem.allocate(storage.tmem_answer)
    memory.initialise_barriers()
    accumulators = Accumulators.at(tmem.start_of(storage.tmem_answer), config.width)

    warpgroup, row = warp >> 2, (warp & (WARPS - 1)) * 32 + ptx.lane()
    if warpgroup == 0:
        cute.arch.setmaxregister_decrease(CONTROL_REGISTERS)
        if warp == _SCHEDULE_WARP:
            items = arguments.work_tiles_per_key_tile
            storage.scheduler.serve(arguments.key_table, arguments.counter, items)
        elif warp == _LOAD_WARP:
            load(storage, arguments)
        elif warp == _MMA_WARP:
            Multiplier.start(storage, accumulators).run(arguments)
        else:
            Writer(storage, arguments, storage.staged.consumer()).run()
    elif warpgroup == _DRAIN_WARPGROUP:
        Drain.start(storage, arguments, accumulators.of_warp(warp), row).run()
    else:
        cute.arch.setmaxregister_increase(ELEMENTWISE_REGISTERS)
        half, stages = warpgroup - _ELEMENTWISE_WARPGROUP, storage.queries.consumer()
        Elementwise(storage, arguments, accumulators.of_warp(warp), half, row, stages).run()

    cute.arch.sync_threads()
    if warp == _MMA_WARP:
        tmem.free(tmem.start_of(storage.tmem_answer))


@cute.jit
def load(storage: Storage, arguments: Arguments) -> None:
    """An item needs K first and frees V first. So each item's K goes where the last one's V was."""
    work_tiles = storage.scheduler.work_tiles()
    states = storage.queries.producer(), storage.cotangents.producer()
    parity = Int32(0)  # counts the items that have steps, and is the stage of K
    work = work_tiles.next()
    while work.exists:
        if work.tile.query_tiles > 0:
            loader = ItemLoader(storage, arguments, work, parity, *states)
            loader.load_keys(arguments.k, parity)
            arguments.blocks(TILE).walk(work, loader)
            parity ^= 1
        storage.scheduler.request()
        work = work_tiles.next()


@dataclass(frozen=True)
class ItemLoader:
    storage: Storage
    arguments: Arguments
    work: WorkTile
    parity: Value
    query_slots: PipelineState
    cotangent_slots: PipelineState

    @cute.jit
    def visit(self, block: QueryBlock) -> None:
        self.load_queries(block)
        self.load_cotangent(block)
        if self.arguments.blocks(TILE).is_first(self.work, block):
            self.load_keys(self.arguments.v, self.parity ^ 1)  # its stage is the last to come free

    def load_keys(self, array: cute.CopyAtom, stage: Value) -> None:
        storage, keys, full = self.storage, self.work.tile, self.storage.keys_values.full(stage)
        head = self.arguments.blocks(TILE).kv_head(self.work)
        storage.keys_values.empty(stage).wait(self.parity ^ 1)
        full.arrive_expecting(storage.kv.size)
        tma.Rows.of(array).load(storage.kv[stage], keys.row, keys.rows, head, full)

    @cute.jit
    def load_queries(self, block: QueryBlock) -> None:
        storage, arguments, queries = self.storage, self.arguments, block.queries
        bounds = [Int32(0), Int32(0)]
        if block.needs_mask:
            intervals = ptx.address_of(arguments.intervals, block.index)
            bounds = masks.read_bounds(intervals, self.work.tile.first_key)
        stage = self.query_slots.wait()
        notes, full = storage.notes(stage), storage.queries.full(stage)
        masks.write_bounds(notes.bounds, bounds)
        ptx.elected("st.shared.b32 [$0], $1;", notes.needs_mask, ptx.where(block.needs_mask, 1, 0))
        corner = arguments.hook.corner(queries, block.head, block.first_key)
        score_hook.send_corner(notes.corner, corner)
        full.arrive_expecting(storage.q.size + STATISTICS_BYTES)
        tma.Rows.of(arguments.q).load(storage.q[stage], queries.row, queries.rows, block.head, full)
        statistics = ptx.address_of(arguments.statistics, block.index, block.head)
        tma.load_bytes(notes.log_totals, statistics, STATISTICS_BYTES, full)

    def load_cotangent(self, block: QueryBlock) -> None:
        stage, queries = self.cotangent_slots.wait(), block.queries
        dout, full = self.storage.dout[stage], self.storage.cotangents.full(stage)
        full.arrive_expecting(dout.size)
        tma.Rows.of(self.arguments.dout).load(dout, queries.row, queries.rows, block.head, full)


@dataclass(frozen=True)
class Multiplier:
    """The role of the warp that starts the products."""

    storage: Storage
    accumulators: Accumulators
    query_stages: PipelineState
    cotangent_stages: PipelineState
    score_slots: PipelineState

    @classmethod
    def start(cls, storage: Storage, accumulators: Accumulators) -> Multiplier:
        loaded = storage.queries.consumer(), storage.cotangents.consumer()
        return cls(storage, accumulators, *loaded, storage.scores.producer())

    @cute.jit
    def run(self, arguments: Arguments) -> None:
        work_tiles, item_parity, parity = self.storage.scheduler.work_tiles(), Int32(0), Int32(0)
        work = work_tiles.next()
        while work.exists:
            steps = arguments.blocks(TILE).count(work)
            if steps > 0:
                parity = self.item(steps, item_parity, parity)
                item_parity ^= 1
            work = work_tiles.next()

    @cute.jit
    def item(self, steps: Value, item_parity: Value, parity: Value) -> Value:
        """`parity` counts the CTA's steps. Returns what it is after the item's."""
        storage, k_stage = self.storage, item_parity
        storage.keys_values.full(k_stage).wait(item_parity)
        q_stage = self.start_scores(k_stage, parity)
        storage.keys_values.full(k_stage ^ 1).wait(item_parity)
        for step in cutlass.range(steps, unroll=1):
            # The assembler would compute all the addresses that no step changes ahead of the loop,
            # and spill them. It cannot tell that this is 0.
            zero = ptx.asm("shr.s32 $0, $1, 31;", step, results=[Int32])[0]
            this = replace(self, accumulators=self.accumulators.shifted(zero))
            q_stage = this.step(item_parity + zero, parity, q_stage, step == 0, step == steps - 1)
            parity ^= 1
        tcgen05.commit(storage.keys_values.empty(k_stage))
        tcgen05.commit(storage.key_gradients.full(DV), storage.key_gradients.full(DK))
        return parity

    @cute.jit
    def step(
        self, item_parity: Value, parity: Value, q_stage: Value, is_first: Value, is_last: Value
    ) -> Value:
        """Starts four products of this step, and S of the next. Returns the next Q's stage."""
        storage, k_stage, v_stage = self.storage, item_parity, item_parity ^ 1
        dout_stage = self.start_weight_gradients(v_stage, parity)
        if is_last:
            tcgen05.commit(storage.keys_values.empty(v_stage))
        storage.key_gradients.empty(DV).wait(item_parity ^ 1)
        self.start_value_gradient(dout_stage, parity, ~is_first)
        next_q_stage = q_stage
        if ~is_last:
            next_q_stage = self.start_scores(k_stage, parity)
        storage.key_gradients.empty(DK).wait(item_parity ^ 1)
        self.start_key_gradient(q_stage, parity, ~is_first)
        self.start_query_gradient(k_stage, parity)
        return next_q_stage

    def start_scores(self, k_stage: Value, parity: Value) -> Value:
        """Starts S with the next Q, whose stage it returns, once the last S and dQ are loaded."""
        storage, stage = self.storage, self.query_stages.wait()
        self.score_slots.wait()
        storage.query_gradients.empty(0).wait(parity ^ 1)
        tmem.acquire()
        tcgen05.multiply(self.accumulators.s, storage.kv[k_stage], storage.q[stage].T)
        tcgen05.commit(storage.scores.full(0))
        return stage

    def start_weight_gradients(self, v_stage: Value, parity: Value) -> Value:
        """Starts dP with the next dO, whose stage it returns."""
        storage, stage = self.storage, self.cotangent_stages.wait()
        storage.weight_gradients.empty(0).wait(parity ^ 1)
        tmem.acquire()
        tcgen05.multiply(self.accumulators.dp, storage.kv[v_stage], storage.dout[stage].T)
        tcgen05.commit(storage.weight_gradients.full(0))
        return stage

    def start_value_gradient(self, stage: Value, parity: Value, accumulate: Value) -> None:
        self.storage.weights.wait(parity)
        tmem.acquire()
        for half in range(HALVES):
            dout = self.storage.dout[stage].row_slice(half * HALF, HALF)
            tcgen05.multiply(
                self.accumulators.dv, self.accumulators.p(half), dout, half > 0 or accumulate
            )
        tcgen05.commit(self.storage.cotangents.empty(stage))

    def start_key_gradient(self, stage: Value, parity: Value, accumulate: Value) -> None:
        self.storage.score_gradients.wait(parity)
        tmem.acquire()
        for half in range(HALVES):
            q = self.storage.q[stage].row_slice(half * HALF, HALF)
            tcgen05.multiply(
                self.accumulators.dk, self.accumulators.ds(half), q, half > 0 or accumulate
            )
        tcgen05.commit(self.storage.queries.empty(stage), self.storage.weight_gradients.empty(0))

    def start_query_gradient(self, k_stage: Value, parity: Value) -> None:
        storage = self.storage
        self.score_slots.peek()
        storage.query_gradients.empty(0).wait(parity ^ 1)
        tmem.acquire()
        tcgen05.multiply(self.accumulators.dq, storage.ds.T, storage.kv[k_stage])
        tcgen05.commit(storage.query_gradients.full(0))
