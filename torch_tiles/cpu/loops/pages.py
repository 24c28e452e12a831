"""Where keys and values are: in one matrix for each head, or in pages."""

from __future__ import annotations

from torch_tiles.cpu.loops.bridge import loop
from torch_tiles.cpu.loops.lanes import is_null, padded, viewed_like
from torch_tiles.cpu.loops.matrices import Matrix, TensorView, matrix_at, pack_rows, prefetch
from torch_tiles.cpu.loops.rows import Call
from torch_tiles.cpu.loops.team import Team, fail
from torch_tiles.cpu.programs.layout import Fault
from torch_tiles.cpu.vector.memory import Pointer
from torch_tiles.score.tile_states import TILE

PIECE_WORDS = 3
_PAGE_FAULT = int(Fault.PAGE)


@loop
def check_pages(call: Call, team: Team) -> None:
    """Each thread checks them all, since it may come to read any."""
    batch, count, _, halves = call.pages.sizes
    for b in range(batch):
        for i in range(count):
            index = matrix_at(call.pages, b, i, 0, 0).data
            if not 0 <= index[0] < call.page_count or (halves > 1 and index[1] != 0):
                fail(team, _PAGE_FAULT)


@loop
def _page_at(call: Call, b: int, i: int) -> int:
    return matrix_at(call.pages, b, i, 0, 0).data[0]


@loop
def list_pieces(call: Call, view: TensorView, b: int, key: int, keys: int, pieces: Pointer) -> int:
    """Cut so many keys at the ends of their pages, and return how many pieces there are.

    A piece is (its offset in the view, its keys, the offset from there to the keys a tile later).
    """
    size, last, count = call.page_size, call.pages.sizes[1] - 1, 0
    (i, row), (lead, rest) = divmod(key, size), divmod(TILE, size)
    while keys:
        carry = row + rest >= size
        start = _page_at(call, b, i) * view.strides[0] + row * view.strides[2]
        later = _page_at(call, b, min(i + lead + carry, last)) * view.strides[0]
        later += (row + rest - carry * size) * view.strides[2]
        piece = pieces + count * PIECE_WORDS
        piece[0], piece[1], piece[2] = start, min(keys, size - row), later - start
        i, row, keys, count = i + 1, 0, keys - piece[1], count + 1
    return count


@loop
def rows_at(
    call: Call, view: TensorView, b: int, head: int, key: int, keys: int, room: Pointer
) -> Matrix:
    """In place, unless they span pages. Those are put together in `room`, which holds a tile."""
    if is_null(call.pages.data):
        return matrix_at(view, b, head, key, 0)
    i, row = divmod(key, call.page_size)
    if row + keys <= call.page_size:
        return matrix_at(view, _page_at(call, b, i), head, row, 0)
    size, done, lead = view.sizes[3], 0, max(TILE // call.page_size, 1)
    copy = viewed_like(room, view.data)
    stride = padded(size, copy)
    while done < keys:
        count = min(keys - done, call.page_size - row)
        later = _page_at(call, b, min(i + lead, call.pages.sizes[1] - 1))
        prefetch(matrix_at(view, later, head, row, 0), count, size, 0, 1)
        source = matrix_at(view, _page_at(call, b, i), head, row, 0)
        pack_rows(copy + done * stride, stride, source, count, size)
        i, row, done = i + 1, 0, done + count
    return Matrix(copy, stride, 1)
