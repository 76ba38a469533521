"""Out-of-core tiling of a survey, through a scratch directory.

Each chunk of a file is saved sorted by block, a square of BLOCK_SIZE metres. A tile is a rectangle of blocks with a
bounded point count. Its buffer has every point in an inner margin, and the lowest point per cell in an outer margin.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opengf_lib.errors import InputError
from opengf_lib.geometry.grid import Grid, get_cell_index
from opengf_lib.geometry.jit import jit
from opengf_lib.paths import handle_write_errors

BLOCK_SIZE = 25.0  # metres
MAX_TILE_POINTS = 3_000_000  # without the buffer
MAX_TILE_BLOCKS = 120  # along each side
MAX_BLOCK_POINTS = 10_000_000  # 16,000 per square metre
RECORD_BYTES, POINT_BYTES = 32, 36  # without and with the index before sorting


class Chunk(NamedTuple):
    """A file of x, y, z (float64) and id (int64) records, sorted by block, with each block's (column, row) and size.

    A block starts with the lowest point of each square metre, so an outer margin reads only `lowest_counts` records.
    """

    path: Path
    blocks: np.ndarray
    counts: np.ndarray
    lowest_counts: np.ndarray
    first_id: int = 0  # of the points before sorting


class Tile(NamedTuple):
    """The blocks in the half-open range [`low`, `high`)."""

    low: np.ndarray
    high: np.ndarray

    def contains_blocks(self, blocks: np.ndarray, margin: int = 0) -> np.ndarray:
        return ((blocks >= self.low - margin) & (blocks < self.high + margin)).all(axis=1)


def count_blocks(metres: float) -> int:
    """Return the number of blocks that cover a distance."""
    return math.ceil(metres / BLOCK_SIZE)


def sort_by_cell(xyz: np.ndarray, cell_size: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the order of the points by cell, the index in it at which each cell starts, and their (column, row)."""
    keys = _compute_cell_keys(xyz, cell_size)
    keys = keys.astype(np.min_scalar_type(keys.max()))  # NumPy uses a radix sort for up to 16 bits
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
    return order, starts, np.floor(xyz[order[starts], :2] / cell_size).astype(np.int64)


def save_chunk(path: Path, xyz: np.ndarray, ids: np.ndarray) -> Chunk:
    """Save points in metres, sorted by block."""
    order, starts, blocks = sort_by_cell(xyz, BLOCK_SIZE)
    starts = np.r_[starts, len(xyz)]
    lowest_counts = _move_lowest_first(xyz, order, starts, blocks)
    buffer = np.empty(len(xyz) * POINT_BYTES, np.uint8)
    _pack_records(xyz.view(np.int64), ids, order, *_split_buffer(buffer))
    with handle_write_errors(path.parent):
        path.write_bytes(buffer.data)
    return Chunk(path, blocks, np.diff(starts), lowest_counts, int(ids[0]))


def plan_tiles(chunks: Sequence[Chunk]) -> Iterator[Tile]:
    """Bisect the occupied blocks into tiles of similar point counts. A survey within MAX_TILE_POINTS is one tile."""
    if not chunks:
        return
    counts = np.concatenate([chunk.counts for chunk in chunks])
    is_single_tile = counts.sum() <= MAX_TILE_POINTS
    stack = [(np.concatenate([chunk.blocks for chunk in chunks]), counts)]
    while stack:
        blocks, counts = stack.pop()
        tile = Tile(blocks.min(axis=0), blocks.max(axis=0) + 1)
        shape = tile.high - tile.low
        total = counts.sum()
        tile_count = max(math.ceil(total / MAX_TILE_POINTS), 1)
        if shape.max() == 1 and total > MAX_BLOCK_POINTS:
            raise InputError(
                f"{total:,} points lie within {BLOCK_SIZE:g} m, more than {MAX_BLOCK_POINTS:,}. Thin them."
            )
        if is_single_tile or shape.max() == 1 or (tile_count == 1 and shape.max() <= MAX_TILE_BLOCKS):
            yield tile
            continue
        axis = shape.argmax()
        if tile_count > 1:
            order = np.argsort(blocks[:, axis], kind="stable")
            rank = np.searchsorted(np.cumsum(counts[order]), total * (tile_count // 2) / tile_count)
            split = blocks[order[rank], axis]
        else:
            split = tile.low[axis] + shape[axis] // 2
        is_lower = blocks[:, axis] < max(split, tile.low[axis] + 1)
        stack += [(blocks[mask], counts[mask]) for mask in (~is_lower, is_lower)]


def estimate_point_count(tile: Tile, chunks: Sequence[Chunk], inner_margin: int, outer_margin: int) -> int:
    """Return an upper bound on the points that `gather_tile` returns with cells of 1 m."""
    blocks, counts = (np.concatenate([getattr(chunk, name) for chunk in chunks]) for name in ("blocks", "counts"))
    is_inner = tile.contains_blocks(blocks, inner_margin)
    is_outer = tile.contains_blocks(blocks, outer_margin) & ~is_inner
    outer_area = len(np.unique(blocks[is_outer], axis=0)) * BLOCK_SIZE**2
    return int(counts[is_inner].sum() + min(counts[is_outer].sum(), outer_area))


def gather_tile(
    tile: Tile, chunks: Sequence[Chunk], inner_margin: int, outer_margin: int, cell_size: float = 1.0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the coordinates, the ids and the core mask (True inside `tile`) of a tile and its buffer.

    The points within `inner_margin` blocks come first, in the order in which they were saved. The lowest point of each
    cell within `outer_margin` blocks follows, with id 0. `cell_size` is a whole number of metres.
    """
    inner_masks = [tile.contains_blocks(chunk.blocks, inner_margin) for chunk in chunks]
    selections = list(zip(chunks, inner_masks, strict=True))
    outer_selections = [(chunk, tile.contains_blocks(chunk.blocks, outer_margin) & ~mask) for chunk, mask in selections]
    lowest = _gather_lowest_points([(chunk, mask) for chunk, mask in outer_selections if mask.any()], cell_size)
    count = sum(chunk.counts[mask].sum() for chunk, mask in selections) + len(lowest)
    xyz, ids, core_mask = np.empty((count, 3)), np.zeros(count, np.int64), np.zeros(count, bool)
    start = 0
    for chunk, mask in selections:
        if mask.any():
            ranges, is_core = _get_ranges(chunk, chunk.counts)[mask], tile.contains_blocks(chunk.blocks[mask])
            outputs = xyz[start:].view(np.int64), ids[start:], core_mask[start:]
            start += _unpack_records(*_map_records(chunk), ranges, is_core, *outputs)
    xyz[start:] = lowest
    return xyz, ids, core_mask


def _gather_lowest_points(selections: list[tuple[Chunk, np.ndarray]], cell_size: float) -> np.ndarray:
    """Return the lowest point of each cell, in row-major order, given chunks and masks of their blocks."""
    if not selections:
        return np.empty((0, 3))
    blocks = np.concatenate([chunk.blocks[mask] for chunk, mask in selections])
    west, south = blocks.min(axis=0) * BLOCK_SIZE
    columns, rows = (np.ptp(blocks, axis=0) + 1) * int(BLOCK_SIZE / cell_size)
    grid = Grid(float(west), float(south), cell_size, int(rows), int(columns))
    lowest = np.full((rows * columns, 3), np.inf)
    for chunk, mask in selections:
        records = _map_records(chunk)[0].view(np.float64)
        _update_lowest_points(grid, lowest, records, _get_ranges(chunk, chunk.lowest_counts)[mask])
    return lowest.compress(lowest[:, 2] < np.inf, axis=0)


def _split_buffer(buffer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return views of a chunk's bytes: its records, and the index that each had before sorting."""
    records, indices = np.split(buffer, [len(buffer) // POINT_BYTES * RECORD_BYTES])
    return records.view(np.int64).reshape(-1, 4), indices.view(np.int32)


def _map_records(chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
    return _split_buffer(np.asarray(np.memmap(chunk.path, np.uint8, "r")))


def _get_ranges(chunk: Chunk, counts: np.ndarray) -> np.ndarray:
    """Return the (start, stop) indices of the first `counts` records of each block."""
    starts = np.cumsum(chunk.counts) - chunk.counts
    return np.column_stack([starts, starts + counts])


@jit
def _compute_cell_keys(xyz: np.ndarray, cell_size: float) -> np.ndarray:
    """Return each point's column-major cell index within the bounding box."""
    columns, rows = np.empty(len(xyz), np.int64), np.empty(len(xyz), np.int64)
    min_column, min_row, max_row = 2**62, 2**62, -(2**62)
    for i in range(len(xyz)):
        columns[i], rows[i] = math.floor(xyz[i, 0] / cell_size), math.floor(xyz[i, 1] / cell_size)
        min_column, min_row, max_row = min(min_column, columns[i]), min(min_row, rows[i]), max(max_row, rows[i])
    for i in range(len(xyz)):
        columns[i] = (columns[i] - min_column) * (max_row - min_row + 1) + rows[i] - min_row
    return columns


@jit
def _move_lowest_first(xyz: np.ndarray, order: np.ndarray, starts: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Stably partition each block of `order`: the lowest point of each square metre first. Return their counts."""
    side = int(BLOCK_SIZE)
    lowest_counts = np.zeros(len(blocks), np.int64)
    cells, others = np.empty(len(order), np.int16), np.empty(len(order), np.int32)
    heights, lowest_indices = np.full(side**2, np.inf), np.empty(side**2, np.int64)
    for block in range(len(blocks)):
        grid = Grid(blocks[block, 0] * BLOCK_SIZE, blocks[block, 1] * BLOCK_SIZE, 1.0, side, side)
        members = order[starts[block] : starts[block + 1]]
        for i, index in enumerate(members):
            cells[i] = cell = get_cell_index(grid, xyz[index, 0], xyz[index, 1])
            if xyz[index, 2] < heights[cell]:
                heights[cell], lowest_indices[cell] = xyz[index, 2], index
        count = 0
        for i, index in enumerate(members):
            members[count] = others[i - count] = index
            count += lowest_indices[cells[i]] == index
            heights[cells[i]] = np.inf
        for i in range(count, len(members)):
            members[i] = others[i - count]
        lowest_counts[block] = count
    return lowest_counts


@jit
def _pack_records(
    xyz_bits: np.ndarray, ids: np.ndarray, order: np.ndarray, records: np.ndarray, indices: np.ndarray
) -> None:
    for i, index in enumerate(order):
        for axis in range(3):
            records[i, axis] = xyz_bits[index, axis]
        records[i, 3], indices[i] = ids[index], index


@jit
def _unpack_records(
    records: np.ndarray,
    indices: np.ndarray,
    ranges: np.ndarray,
    is_core: np.ndarray,
    xyz_bits: np.ndarray,
    ids: np.ndarray,
    core_mask: np.ndarray,
) -> int:
    """Copy the records in `ranges` to the last three arguments, in their order before sorting. Return their count."""
    ranks = np.zeros(len(records), np.int32)
    for start, stop in ranges:
        for i in range(start, stop):
            ranks[indices[i]] = 1
    count = 0
    for index, is_selected in enumerate(ranks):
        ranks[index] = count
        count += int(is_selected)
    for block, (start, stop) in enumerate(ranges):
        for i in range(start, stop):
            rank = ranks[indices[i]]
            for axis in range(3):
                xyz_bits[rank, axis] = records[i, axis]
            ids[rank], core_mask[rank] = records[i, 3], is_core[block]
    return count


@jit
def _update_lowest_points(grid: Grid, lowest: np.ndarray, records: np.ndarray, ranges: np.ndarray) -> None:
    for start, stop in ranges:
        for i in range(start, stop):
            cell = get_cell_index(grid, records[i, 0], records[i, 1])
            if records[i, 2] < lowest[cell, 2]:
                for axis in range(3):
                    lowest[cell, axis] = records[i, axis]
