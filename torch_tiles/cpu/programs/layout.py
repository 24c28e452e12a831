"""What the host, the loops and a program's functions agree on.

A program reaches the loops as a pointer to 64-bit words: the `Word`s below, then its numbers, its
sizes, and each capture's address, shape and strides. Each of its functions takes

    (program, b, h, first query, queries, first key, keys, source, target, extra)
"""

from __future__ import annotations

import enum


class Word(enum.IntEnum):
    # Addresses of functions. Zero where the program or the kernel has no need of one.
    INNER = 0  # target = the scores of the products in source, where no mask reaches them
    MASKED = 1  # the same anywhere. Both raise the maxima in extra, and may work in place
    WEIGHT = 2  # target = source * weight
    INNER_GRADIENT = 3  # target = the products' gradient, from the scores' gradient in target
    MASKED_GRADIENT = 4  # both also leave a tile in extra for each learned table
    # In forward mode those two give the scores' tangent, from the products' tangent in target.
    SCAN = 5  # extra = a bit for each key that some query sees, and for each that none has masked
    SPAN = 6  # extra = the first key of each query, then its stop
    STATE = 7  # extra = the tile's state
    CHECK = 8  # extra = a Fault, for the queries given and all else
    # Facts.
    DEAD_BELOW = 9  # a float64: see `Masking`
    NAN_ROWS = 10
    GRADIENT_READS_SCORE = 11
    MASK_READS_HEAD = 12
    NORMALISES = 13
    # The shape of the scores.
    BATCH = 14
    HEADS = 15
    QUERIES = 16
    KEYS = 17


class Fault(enum.IntEnum):
    NONE = 0
    INDEX = 1
    DIVISION = 2
    MEMORY = 3
    PAGE = 4
