"""Finds the loops in a kernel's SASS, and what one steady-state trip through each executes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import networkx as nx

_LINE = re.compile(r"\s*(?:(\.L_\w+):|/\*\w+\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*(.*?)\s*;)")
_WORK = ("UTCHMMA", "UTMALDG", "UBLKCP", "UBLKRED", "REDG.E.ADD.F32", "MUFU.EX2")
_SIGNALS = ("SYNCS.ARRIVE", "BAR.", "UTCBAR")
_DESCRIPTOR = re.compile(r"\b0x[0-9a-f]{4,5}490\b")  # 16-bit operands, float32 accumulator
_MASKING = ("SEL", "FSEL", "LOP3")


class Instruction(NamedTuple):
    opcode: str  # with its modifiers, as in "MUFU.EX2"
    operands: str
    predicated: bool
    descriptor: int = 0  # of an MMA: its shape and types
    is_rolled: bool = False  # whether it is in a loop of MMAs alone, which a trip passes once


Trip = list[Instruction]


def count(instructions: Trip, *prefixes: str) -> int:
    return sum(instruction.opcode.startswith(prefixes) for instruction in instructions)


def steady_trips(sass: str, masked: bool = False) -> list[Trip]:
    """One trip through each innermost loop, not counting the loops that spin on a barrier.

    A trip takes the branches with the most MMAs, copies and exponentials, then those with the
    most signals to other warps, and then the fewest instructions. So every barrier is found ready,
    and no block is masked or rescaled. With `masked`, it prefers the branches with the most
    selects and bit operations to the shortest, and so runs all the mask code that a block can meet.
    """
    instructions, graph = _parse(sass)
    return list(_trips(instructions, graph, graph, masked))


def _parse(sass: str) -> tuple[Trip, nx.DiGraph]:
    """The instructions, and which can follow which."""
    instructions: Trip = []
    labels = {}
    for match in filter(None, map(_LINE.match, sass.splitlines())):
        label, predicate, opcode, operands = match.groups()
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(Instruction(opcode, operands, predicate is not None))
    instructions, graph = list(_with_descriptors(instructions)), nx.DiGraph()
    for index, (opcode, operands, predicated, *_) in enumerate(instructions):
        jumps = opcode.startswith(("BRA", "BRX"))
        # `BRA.U.ANY` repeats a copy for each lane that asks for one, and only one lane does.
        for label in re.findall(r"\.L_\w+", operands) if jumps and opcode != "BRA.U.ANY" else ():
            body = instructions[labels[label] : index]
            if count(body, "UTCHMMA") and not count(body, "SYNCS", "BRA"):
                instructions[labels[label] : index] = [x._replace(is_rolled=True) for x in body]
            else:
                graph.add_edge(index, labels[label])
        conditional = predicated or (opcode.startswith("BRA") and "," in operands)
        if conditional or not (jumps or opcode.startswith(("EXIT", "RET"))):
            graph.add_edge(index, index + 1)
    return instructions, graph


def _with_descriptors(instructions: Trip) -> Iterator[Instruction]:
    """Follows the MMAs' descriptors from the constants that they start as, in the code's order."""
    held: dict[str, int] = {}
    for instruction in instructions:
        if register := re.search(r"idesc\[(\w+)\]", instruction.operands):
            instruction = instruction._replace(descriptor=held.get(register[1], 0))
        elif instruction.opcode.startswith(("UMOV", "MOV", "IMAD.MOV", "IMAD.U32", "R2UR")):
            target, *_, source = instruction.operands.replace(".reuse", "").split(", ")
            held[target] = int(source, 16) if _DESCRIPTOR.match(source) else held.get(source, 0)
        yield instruction


def _trips(
    instructions: Trip, whole: nx.DiGraph, graph: nx.DiGraph, masked: bool
) -> Iterator[Trip]:
    for nodes in nx.strongly_connected_components(graph):
        if not count([instructions[i] for i in nodes if i < len(instructions)], *_WORK, *_SIGNALS):
            continue
        if len(nodes) == 1:
            continue
        head = min(node for node in nodes if set(whole.predecessors(node)) - nodes)
        body = nx.DiGraph(graph.subgraph(nodes))
        tails = list(body.predecessors(head))
        body.remove_edges_from((tail, head) for tail in tails)
        inner = list(_trips(instructions, whole, body, masked))
        yield from inner or [_best_path(instructions, body, head, tails, masked)]


def _best_path(
    instructions: Trip, body: nx.DiGraph, head: int, tails: list[int], masked: bool
) -> Trip:
    """Only loops without work or signals are left in `body`, so no cycle improves a path."""
    outside_loops = {min(x) for x in nx.strongly_connected_components(body) if len(x) == 1}

    def cost(_: int, node: int, __: object) -> int:
        visited = [instructions[node]]
        masking = count(visited, *_MASKING) if masked and node in outside_loops else 0
        return (
            1
            - count(visited, *_WORK) * 10**12
            - count(visited, *_SIGNALS) * 10**8
            - masking * 10**4
        )

    costs, paths = nx.single_source_bellman_ford(body, head, weight=cost)
    return [instructions[node] for node in paths[min(tails, key=costs.__getitem__)]]
