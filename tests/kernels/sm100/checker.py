"""Hands a simulated launch to sentryward, a static checker that shares nothing with the simulator.

The simulator supplies only what the real launcher passes: the CTA's shape and the parameters. The
PTX is what ships, but for the rewrites in `_rewritten`. docs/blackwell.md says what they omit.
"""

import json
import re
import struct
from dataclasses import dataclass
from unittest import mock

import jax
import numpy as np
import sentryward

from jax_fa4 import _simulator
from jax_fa4._kernels.sm100.backward.contribution import PART_BYTES

_FIRST_ARRAY, _ARRAY_SPACING = 0x7000_0000_0000, 1 << 37  # the simulator's global addresses
_DESCRIPTOR_BYTES = 128
_ELEMENT_TYPES = {0: "u8", 6: "f16", 10: "bf16"}
_ROW_FLOATS = 256  # of the arrays that stand in for the source or target of a copy of plain bytes
_ROWS = 1 << 14
_COLUMN_GROUP = 16
_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
_STORE = "cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group"
_WINDOW, _SHORT_WINDOW = 2**30, 256


@dataclass(frozen=True)
class Launch:
    """One CTA, or one pair, that runs every work tile."""

    ptx: str
    record: object  # from the simulator
    inputs: list


def record(function, *args):
    """Simulates `function`, and returns the launch of each tcgen05 kernel by its module's name."""
    calls, simulate = {}, _simulator.simulate

    def spy(*, name, ptx, inputs, **others):
        if "tcgen05" in ptx:
            jax.debug.callback(lambda *arrays: calls.update({name: (ptx, arrays)}), *inputs)
        return simulate(name=name, ptx=ptx, inputs=inputs, **others)

    session = _simulator.session(sm_count=1, trace=["tcgen05.ld", "tcgen05.st", "tcgen05.mma"])
    with mock.patch.object(_simulator, "simulate", spy), session as report:
        jax.block_until_ready(jax.jit(lambda *x: function(*x))(*args))  # lowered anew
        jax.effects_barrier()
    assert {event.column % _COLUMN_GROUP for event in report.events} == {0}
    launches = {}
    for name, (ptx, inputs) in calls.items():
        (launch,) = (x for x in report.launches if f".entry {x.kernel}(" in ptx)
        launches[name] = Launch(ptx.replace(launch.kernel, "kernel"), launch, inputs)
    return launches


def check(launch, folder):
    """sentryward's report."""
    ptx, stand_ins = _rewritten(launch.ptx, len(launch.record.parameters))
    (folder / "kernel.ptx").write_text(ptx)
    (folder / "input.json").write_text(json.dumps(_description(launch, stand_ins)))
    return sentryward.verify(
        folder / "kernel.ptx", input=folder / "input.json", timeout_seconds=1200
    )


def _rewritten(ptx, parameters):
    """The PTX in forms that sentryward takes, and the bytes of each copy that has a stand-in."""
    sizes = []

    def stand_in(size_register):
        """Only a part of dQ has a size that varies. Its stand-in copies the whole part."""
        constant = re.search(rf"mov\.b32\s+{size_register}, (\d+);", ptx)
        sizes.append(int(constant[1]) if constant else PART_BYTES)
        return f"%stand_in{len(sizes) - 1}, {{%zero, %row}}"

    def load(match):
        return f"{_LOAD} [{match[1]}], [{stand_in(match[2])}],"

    def store(match):
        return f"{_STORE} [{stand_in(match[2])}], [{match[1]}]; add.s32 %row, %row, 64;"

    def swap(match):
        destination, source, size, barrier = match.groups()
        sizes.extend(2 * [int(size)])
        read, written = (f"%stand_in{len(sizes) - i}, {{%zero, %row}}" for i in (1, 2))
        return (
            f"@leader {_STORE} [{read}], [{source}]; add.s32 %row, %row, 64;"
            " cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
            f" @leader {_LOAD} [{destination}], [{written}], [{barrier}];"
        )

    register = r"(%r\d+)"
    for pattern, replacement in {
        # Three quarters of the instructions are arithmetic that reaches no address and no branch.
        r"(?m)^\s(?:(?:add|sub|mul|fma|neg|max|ex2|cvt)\S*\.f32\S*\s|mov\.b64\s.*\{).*": "",
        # The only CTA claims work tiles 0, 1, 2 and so on, and never waits at a semaphore.
        rf"atom\.relaxed\.gpu\S* {register}, .*;": r"mov.b32 \1, %work; add.s32 %work, %work, 1;",
        rf"ld\.acquire\.gpu\S* {register}, .*;": r"mov.b32 \1, 1000000;",
        r"@leader red\.release\.gpu.*;": "",
        r"red\.relaxed\.gpu\.global\.add\.v4": "st.global.v4",
        r"(tcgen05\.(ld|st)\.sync\.aligned\.32x32b)\.x(?:16|32)\.b32 (.*);": _sampled_columns,
        # sentryward loses an address in tensor memory at a shuffle. Every lane has loaded this one.
        rf"(ld\.shared\.b32 {register},[^;]*;[^;]*)shfl\.sync\.idx\.b32\s+{register}, \2, 0,.*;": (
            r"\1mov.b32 \3, \2;"
        ),
        # A branch that is never taken, and only keeps the assembler from moving code.
        r"\{ \.reg \.pred p; AGAIN: .*\}": "",
        # Data decides whether the forward rescales. Here it always does.
        r"vote\.sync\.any\.pred\s+(%p\d+),.*;": r"setp.eq.s32 \1, %zero, 0;",
        # It refuses huge axes. The shorter window moves every row of an array on by as much.
        r"(@leader \S*)\.5d(.*\{%r\d+), (%r\d+)(, %r\d+, %r\d+), %r\d+\}": (
            rf"sub.s32 %start, \3, {_WINDOW - _SHORT_WINDOW}; \1.4d\2, %start\4}}"
        ),
        # A copy to the partner becomes one that reads its source, then one that fills its target.
        r"@leader cp\.async\.bulk\.shared\S* \[(%r\d+)\], \[(%r\d+)\], (\d+), \[(%r\d+)\];": swap,
        # It takes only tensor copies. These keep their shared memory, barrier and group.
        rf"cp\.async\.bulk\.shared\S* \[{register}\], \[%rd\d+\], {register},": load,
        rf"cp(?:\.reduce)?\.async\.bulk\.global\S* \[%rd\d+\], \[{register}\], {register};": store,
    }.items():
        ptx = re.sub(pattern, replacement, ptx)

    names = [f"kernel_param_{parameters + i}" for i in range(len(sizes))]
    declared = "".join(f", .param .align 64 .b8 {name}[{_DESCRIPTOR_BYTES}]" for name in names)
    registers = "%work", "%row", "%start", "%zero"
    prologue = "".join(f".reg .b32 {name}; mov.b32 {name}, 0;" for name in registers)
    for i, name in enumerate(names):
        pointer = f"%stand_in{i}"
        prologue += f".reg .b64 {pointer}; mov.b64 {pointer}, {name};"
        prologue += f"cvta.param.u64 {pointer}, {pointer};"
    ptx = ptx.replace("\n)\n", f"{declared}\n)\n", 1)
    return re.sub(r"\.reg \.b64\s+%rd<\d+>;", rf"\g<0> {prologue}", ptx, count=1), sizes


def _sampled_columns(match):
    """sentryward's time grows with the square of the cells of tensor memory that are touched.

    Two runs of whole groups of columns overlap exactly when the groups' first columns do.
    """
    address, registers = re.search(r"\[(.*)\]", match[3])[1], re.search(r"\{(.*)\}", match[3])[1]
    accesses = []
    for column, register in list(enumerate(registers.split(", ")))[::_COLUMN_GROUP]:
        operands = [f"{{{register}}}", f"[{address} + {column}]"]
        accesses.append(
            f"{match[1]}.x1.b32 {', '.join(operands[:: 1 if match[2] == 'ld' else -1])};"
        )
    return " ".join(accesses)


def _description(launch, stand_ins):
    """sentryward's input: the launch, the parameters, and the tables that steer the kernel."""
    parameters = launch.record.parameters
    maps = {i: _tensor_map(x) for i, x in enumerate(parameters) if len(x) == _DESCRIPTOR_BYTES}
    maps |= {len(parameters) + i: _stand_in_map(i, size) for i, size in enumerate(stand_ins)}
    declarations = [
        {"parameter": i, "type": "tensor_map", "object": x["object"]} for i, x in maps.items()
    ]
    arguments, tables = [], []
    for index, offset, bits in _parameter_fields(launch.ptx):
        place = {"parameter": index, "offset": offset}
        value = int.from_bytes(parameters[index][offset : offset + bits // 8], "little")
        if value < _FIRST_ARRAY:
            arguments.append({**place, "type": f"u{bits}", "value": value})
            continue
        array = _array_at(value)
        declarations.append({**place, "type": "pointer", "object": f"array{array}"})
        if array < len(launch.inputs) and (table := launch.inputs[array]).dtype == np.int32:
            tables.append(
                {**place, "shapes": np.maximum(table, 0).reshape(len(table), -1).tolist()}
            )
    return {
        "schema": "spverify.kernel-input/v1",
        "launch": {
            "grid_dim": launch.record.blocks,
            "block_dim": launch.record.threads,
            "cluster_dim": launch.record.cluster,
            "dynamic_shared_bytes": launch.record.dynamic_shared_bytes,
        },
        "declarations": declarations,
        "arguments": arguments,
        "shape_arrays": tables,
        "tma_descriptors": [{"parameter": i, **fields} for i, fields in maps.items()],
    }


def _parameter_fields(ptx):
    """The parameter, offset and width of each integer or pointer that the kernel is passed."""
    pattern = r"ld\.param(?:\.v(\d))?\.\w(\d+)\s[^\[]*\[kernel_param_(\d+)(?:\+(\d+))?\]"
    return sorted(
        {
            (int(index), int(offset or 0) + i * int(bits) // 8, int(bits))
            for count, bits, index, offset in re.findall(pattern, ptx)
            for i in range(int(count or 1))
            if not re.search(rf"\.param \.f32 kernel_param_{index}\b", ptx)
        }
    )


def _array_at(address):
    return (address - _FIRST_ARRAY) // _ARRAY_SPACING


def _tensor_map(descriptor):
    """A descriptor from `tma.describe`, with a short window and no axis that steps back over it."""
    base, kind, *words = struct.unpack_from("<QI4I4x5I3x5B", descriptor)
    strides, shape, box = words[:3], [x + 1 for x in words[4:9]], [x + 1 for x in words[9:13]]
    assert (shape[1], shape[4]) == (_WINDOW, _WINDOW + 1)
    return {
        "object": f"array{_array_at(base)}",
        "element_type": _ELEMENT_TYPES[kind >> 7 & 15],
        "rank": 4,
        "global_strides_bytes": [16 * x for x in strides],
        "global_shape": [shape[0], _SHORT_WINDOW, *shape[2:4]],
        "box_shape": box,
        "swizzle": ("none", "32B", "64B", "128B")[kind >> 13 & 3],
        **_plain_fields(4),
    }


def _stand_in_map(number, size):
    return {
        "object": f"stand_in{number}",
        "element_type": "f32",
        "rank": 2,
        "global_strides_bytes": [4 * _ROW_FLOATS],
        "global_shape": [_ROW_FLOATS, _ROWS],
        "box_shape": [_ROW_FLOATS, size // (4 * _ROW_FLOATS)],
        "swizzle": "none",
        **_plain_fields(2),
    }


def _plain_fields(rank):
    return {
        "base_byte_offset": 0,
        "element_strides": [1] * rank,
        "interleave": "none",
        "oob_fill": "zero",
    }
