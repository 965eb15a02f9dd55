"""Sums whose result does not depend on the order of their terms, as kernel and host lay them out.

A sum is four int32 words: a 64-bit total, the bits of its largest term's size, and one unused. A
term is scaled by the power of two that takes the largest to just below 2^32, and rounded.
"""

WORDS, LARGEST_WORD = 4, 2
TOP_EXPONENT = 127 + 31  # as float32 stores it
LEAST_EXPONENT = 32  # of the largest term, so that the scale and its reciprocal are normal numbers
