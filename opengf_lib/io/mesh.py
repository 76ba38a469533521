"""Export of a DTM as a PLY mesh."""

from pathlib import Path

import numpy as np

from opengf_lib.geometry.grid import Grid


def write_mesh(path: Path, grid: Grid, heights: np.ndarray, scale: np.ndarray) -> None:
    """Write a vertex per valid pixel, as doubles in the source's units, and triangles with upward normals."""
    is_valid = ~np.isnan(heights)
    vertices = np.column_stack([grid.compute_centres(*np.nonzero(is_valid)), heights[is_valid]]) / scale
    vertex_indices = np.where(is_valid, np.cumsum(is_valid, dtype=np.int32).reshape(grid.shape) - 1, -1)
    south_west, south_east = vertex_indices[:-1, :-1], vertex_indices[:-1, 1:]
    north_west, north_east = vertex_indices[1:, :-1], vertex_indices[1:, 1:]
    corners = np.stack([south_west, south_east, north_east, south_west, north_east, north_west], axis=-1).reshape(-1, 3)
    corners = corners[corners.min(axis=1) >= 0]
    faces = np.empty(len(corners), [("count", "u1"), ("corners", "<i4", 3)])
    faces["count"], faces["corners"] = 3, corners
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header += [f"property double {axis}" for axis in "xyz"]
    header += [f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header", ""]
    with path.open("wb") as file:
        file.writelines(["\n".join(header).encode(), vertices.astype("<f8").tobytes(), faces.tobytes()])
