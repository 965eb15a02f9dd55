"""Masks on wgmma fragments: a word for each of a thread's two rows, with a bit for each entry."""

from __future__ import annotations

from jax_fa4._kernels.common.bits import WORD_BITS, where_bits
from jax_fa4._kernels.common.instructions import instruction
from jax_fa4._kernels.hardware import ptx, wgmma
from jax_fa4._kernels.hardware.ptx import Fragment


def where_set(words: Fragment, fragment: Fragment, otherwise: float) -> Fragment:
    rows = zip(words, wgmma.split_rows(fragment), strict=True)
    return wgmma.join_rows([where_bits([word], row, otherwise) for word, row in rows])


def where_set_again(words: Fragment, fragment: Fragment, otherwise: float) -> Fragment:
    """For a second use of `words`. The assembler would save each predicate of the first, dearly."""
    mirrored = [instruction("brev.b32", "int32", word) for word in words]
    return wgmma.join_rows(
        [
            [ptx.where_bit(word, WORD_BITS - 1 - i, x, otherwise) for i, x in enumerate(row)]
            for word, row in zip(mirrored, wgmma.split_rows(fragment), strict=True)
        ]
    )
