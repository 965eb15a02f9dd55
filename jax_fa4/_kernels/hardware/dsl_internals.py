"""All that the kernels need of the CuTe DSL's private modules, which any release may move."""

from __future__ import annotations

from collections.abc import Sequence

import cutlass
from cutlass import Int64, Numeric, cute

try:
    from cutlass._mlir.dialects.cute_nvgpu import atom_make_exec_tma, get_tma_desc_addr
    from cutlass._mlir.dialects.llvm import StructType, extractvalue, inline_asm
    from cutlass._mlir.ir import Type
except ImportError as error:
    raise ImportError(
        f"CuTe DSL {cutlass.__version__} has moved a private name that jax_fa4's kernels use "
        f"({error}); all such uses are in {__name__}"
    ) from error


def inline_ptx(
    text: str,
    constraints: Sequence[str],
    operands: Sequence[Numeric],
    results: Sequence[type[Numeric]],
    has_side_effects: bool,
) -> list[Numeric]:
    """LLVM's inline assembly. The DSL's own wrapper cannot tie a result to an operand."""
    types = [dtype.mlir_type for dtype in results]
    packed = inline_asm(
        StructType.get_literal(types) if len(types) > 1 else next(iter(types), None),
        [x.ir_value() for x in operands],
        text,
        ",".join(constraints),
        has_side_effects=has_side_effects,
    )
    if len(results) <= 1:
        return [dtype(packed) for dtype in results]
    return [dtype(extractvalue(types[i], packed, [i])) for i, dtype in enumerate(results)]


def tensor_map_address(atom: cute.CopyAtom) -> Int64:
    """In a kernel: the address of a TMA atom's descriptor, for instructions that we write."""
    pointer_type = Type.parse("!cute.ptr<!cute_nvgpu.tma_descriptor_tiled, generic, align<128>>")
    return Int64(get_tma_desc_addr(pointer_type, atom_make_exec_tma(atom._trait.value)).toint())
