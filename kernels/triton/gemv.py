"""y = W x for q8_0 and q4_0, repacked as a plane of quants and then a plane of f16 scales.

A program takes ROWS rows, WORDS words of four bytes at a time. With a word for each thread, a
thread's part of x is one 16-byte load that serves all the rows, and Triton has no layouts to
convert inside the loop. Tensors are indexed by word, row and byte.
"""

# Triton is optional, and has no type information.
# mypy: disable-error-code="import-not-found, import-untyped"

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

jit: Callable[[Callable[..., Any]], Any] = triton.jit


@jit
def centred(unsigned: tl.tensor, offset: tl.constexpr) -> tl.tensor:
    """`unsigned - offset` as f32. Set into the mantissa of 2^23, it needs no slow conversion."""
    return (unsigned | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + offset)


@jit
def q8_0_terms(quants: tl.tensor, x: tl.tensor, word: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A byte is one signed weight."""
    byte = tl.arange(0, 4)[None, None, :]
    weights = centred(((quants >> 8 * byte) & 255) ^ 128, 128)
    return weights * tl.load(x + 4 * word + byte, mask=inside, other=0.0)


@jit
def q4_0_terms(quants: tl.tensor, x: tl.tensor, word: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Byte i of a block holds weight i in its low half, and weight i + 16 in its high half."""
    byte = tl.arange(0, 4)[None, None, :]
    at = x + word // 4 * 32 + word % 4 * 4 + byte
    pair = quants >> 8 * byte
    low = centred(pair & 15, 8) * tl.load(at, mask=inside, other=0.0)
    return low + centred((pair >> 4) & 15, 8) * tl.load(at + 16, mask=inside, other=0.0)


@jit
def gemv(
    w: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    BLOCK_WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """A row has `blocks` blocks, and a block BLOCK_WORDS of quants."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    # Rows past the end read the last one again, and store nothing.
    first_block = tl.minimum(row, rows - 1).to(tl.int64)[None, :, None] * blocks
    scales = (w + rows.to(tl.int64) * blocks * BLOCK_WORDS).to(tl.pointer_type(tl.float16))
    sums = tl.zeros((WORDS, ROWS), tl.float32)
    for first in range(0, blocks * BLOCK_WORDS, WORDS):
        word = first + tl.arange(0, WORDS)[:, None, None]
        inside = word < blocks * BLOCK_WORDS
        quants = tl.load(w + first_block * BLOCK_WORDS + word, mask=inside, other=0)
        scale = tl.load(scales + first_block + word // BLOCK_WORDS, mask=inside, other=0.0)
        if BLOCK_WORDS == 8:
            terms = q8_0_terms(quants, x, word, inside)
        else:
            terms = q4_0_terms(quants, x, word, inside)
        sums += tl.sum(scale.to(tl.float32) * tl.sum(terms, axis=2, keep_dims=True), axis=2)
    tl.store(y + row, tl.sum(sums, axis=0), mask=row < rows)
