"""`opengf dtm`: the digital terrain model (DTM) of a survey of any size, triangulated tile by tile."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from opengf_lib.errors import InputError, require_between
from opengf_lib.geometry.grid import Grid, build_aligned_grid, compute_bounds
from opengf_lib.io.crs import UNITS
from opengf_lib.io.points import GROUND
from opengf_lib.methods import DEFAULT_METHOD
from opengf_lib.paths import handle_write_errors
from opengf_lib.runtime import show_progress
from opengf_lib.survey import tiles
from opengf_lib.survey.classes import OVERLAP, TERRAIN, UNLABELLED, WATER, get_class_roles
from opengf_lib.survey.classification import QUERY_FLAG, classify_tile
from opengf_lib.survey.coverage import MIN_TERRAIN_FRACTION, Coverage
from opengf_lib.survey.files import (
    Survey,
    collect_errors,
    iterate_valid_chunks,
    list_input_files,
    open_survey,
    require_distinct_outputs,
)
from opengf_lib.survey.outputs import Output, create_scratch, remove_stale_scratch

INNER_MARGIN, OUTER_MARGIN = 2, 40  # blocks around a tile: with all ground points, and with enough to span a gap
OUTER_CELL_SIZE = 5.0  # metres; the outer margin has one ground point per cell

log = logging.getLogger(__name__)


def write_terrain(
    inputs: Sequence[Path | str],
    output: Path | str,
    resolution: float | str = 1.0,
    *,
    units: str | None = None,
    z_units: str | None = None,
    classes: Collection[int] | None = None,
    overwrite: bool = False,
) -> None:
    """Write the DTM of a survey. Areas without ground are classified first, unless `classes` omits 2.

    Parameters
    ----------
    inputs, units, z_units, overwrite : as in `classify_files`.
    output : a GeoTIFF (.tif) or a mesh (.ply).
    resolution : the pixel size in metres, or text with a unit such as "3ft".
    classes : the class codes to triangulate; the terrain classes by default.

    Raises
    ------
    InputError
        If an argument is invalid, a file is damaged, or there is no ground point.
    """
    for code in () if classes is None else classes:
        require_between(0, 255, integer=True, classes=code)
    output = Path(output)
    if output.suffix.lower() not in (".tif", ".tiff", ".ply"):
        raise InputError(f"The DTM is a GeoTIFF or a mesh: {output} must end in .tif or .ply.")
    sources = list_input_files(inputs)
    require_distinct_outputs(sources, output)
    target = Output(output, inputs)
    target.require_replaceable(overwrite)
    survey = open_survey(sources, units, z_units)
    resolution = _parse_resolution(resolution, survey.srs.horizontal)
    remove_stale_scratch(output.parent)
    with create_scratch(output) as scratch:
        ground = _GroundStore(scratch, resolution, classes)
        unclassified_indices = ground.read_survey(survey)
        if ground.footprint.point_count and (classes is None or GROUND in classes):
            _classify_gaps(survey, unclassified_indices, ground)
        grid, heights = ground.rasterise_terrain()
        if np.isnan(heights).all():
            raise InputError(f"The {ground.count:,} ground points cover no pixel of {resolution:g} m.")
        with target.write_atomically(scratch) as temporary_path:
            if output.suffix.lower() == ".ply":
                from opengf_lib.io.mesh import write_mesh

                write_mesh(temporary_path, grid, heights, survey.scale)
            else:
                from opengf_lib.io.geotiff import write_geotiff

                if survey.srs.crs is None:
                    log.warning(f"{output} gets no CRS: the input has none as WKT or an EPSG code")
                write_geotiff(temporary_path, grid, heights, survey.srs, survey.scale)
    origins = [f"{count:,} of class {code}" for code, count in enumerate(ground.class_counts) if count]
    if classified_count := ground.count - ground.class_counts.sum():
        origins.append(f"{classified_count:,} newly classified")
    size = f"{grid.columns:,} x {grid.rows:,} pixels of {resolution:g} m"
    log.info(f"{output}: {size} from {ground.count:,} ground points ({', '.join(origins)})")


def _parse_resolution(resolution: float | str, survey_unit: float | None) -> float:
    """Return `resolution` in metres. In a survey in feet, both ft and us-ft mean the survey's unit."""
    if isinstance(resolution, str):
        match = re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d+)?)\.? *(m|ft|us-ft)?", resolution.strip().lower())
        if not match:
            raise InputError(f"resolution must be a positive number of metres, or as in 3ft, not {resolution!r}.")
        unit = UNITS[match[2] or "m"]
        resolution = float(match[1]) * (survey_unit if survey_unit and np.isclose(unit, survey_unit) else unit)
    require_between(0.01, 1000, resolution=resolution)
    return resolution


class _GroundStore:
    """A survey's ground points, stored in a scratch directory, and the footprint of all its points."""

    def __init__(self, scratch: Path, resolution: float, classes: Collection[int] | None) -> None:
        from opengf_lib.terrain import Footprint

        self.scratch, self.resolution, self.classes = scratch, resolution, classes
        self.count = 0
        self.class_counts = np.zeros(256, np.int64)
        self.footprint = Footprint(resolution)
        self.coverage = Coverage(self.footprint.cell)
        self.chunks: list[tiles.Chunk] = []
        self.corners: list[np.ndarray] = []

    def add_points(self, xyz: np.ndarray) -> None:
        if len(xyz):
            ids = self.count + np.arange(len(xyz))
            self.chunks.append(tiles.save_chunk(self.scratch / f"ground_{self.count}", xyz, ids))
            self.corners += compute_bounds(xyz)
            self.count += len(xyz)

    def read_survey(self, survey: Survey) -> list[int]:
        """Add the points of the terrain classes. Return the indices of the files that have almost no ground."""
        unclassified_indices = []
        water_paths: list[Path] = []
        point_count = 0
        for file_index, file in enumerate(show_progress(survey.files, "reading")):
            counts = np.zeros(256, np.int64)
            roles = get_class_roles(file, self.classes)
            with collect_errors(survey.failures):
                for xyz, _, classes in iterate_valid_chunks(file, survey.scale, roles):
                    counts += np.bincount(classes, minlength=256)
                    point_roles = roles[classes]
                    self.footprint.add_points(self.coverage.add_points(xyz, classes, point_roles))
                    self.add_points(xyz.compress((point_roles == TERRAIN) & (classes != WATER), axis=0))
                    if roles[WATER] == TERRAIN and (classes == WATER).any():
                        water_paths.append(self.scratch / f"water_{len(water_paths)}.npy")
                        with handle_write_errors(self.scratch):
                            np.save(water_paths[-1], xyz[classes == WATER])
            point_count += int(counts.sum())
            counts[WATER] = 0
            self.class_counts += counts * (roles == TERRAIN)
            if counts[roles == TERRAIN].sum() < MIN_TERRAIN_FRACTION * counts[roles == UNLABELLED].sum():
                unclassified_indices.append(file_index)
        survey.raise_failures()  # the triangulation would interpolate across a missing file
        self.footprint.point_count = point_count  # it received only one point per cell
        for xyz in map(np.load, water_paths):  # water is terrain only where its bottom was not measured
            xyz = xyz[~np.isin(self.coverage.compute_keys(xyz), self.coverage.bottom_keys)]
            self.add_points(xyz)
            self.class_counts[WATER] += len(xyz)
        return unclassified_indices

    def rasterise_terrain(self) -> tuple[Grid, np.ndarray]:
        from opengf_lib.terrain import NO_GROUND_MESSAGE, Terrain

        if not self.count:
            raise InputError(
                NO_GROUND_MESSAGE if self.classes is None else f"No point is in classes={list(self.classes)}."
            )
        grid = build_aligned_grid(np.array(self.corners), self.resolution)
        heights = np.full(grid.shape, np.nan)
        footprint_mask = self.footprint.compute_mask(grid)
        # The block index of each pixel column and row.
        columns, rows = (
            np.floor((start + (np.arange(count) + 0.5) * grid.cell) / tiles.BLOCK_SIZE).astype(np.int64)
            for start, count in ((grid.west, grid.columns), (grid.south, grid.rows))
        )
        plan = list(tiles.plan_tiles([*self.chunks, _build_footprint_chunk(footprint_mask, columns, rows)]))
        for tile in show_progress(plan, "triangulating"):
            west, east = np.searchsorted(columns, [tile.low[0], tile.high[0]]).tolist()
            south, north = np.searchsorted(rows, [tile.low[1], tile.high[1]]).tolist()
            points = tiles.gather_tile(tile, self.chunks, INNER_MARGIN, OUTER_MARGIN, OUTER_CELL_SIZE)[0]
            if len(points) and west < east and south < north:
                x, y = grid.west + west * grid.cell, grid.south + south * grid.cell
                window = Grid(x, y, grid.cell, north - south, east - west)
                heights[south:north, west:east] = Terrain(points).to_raster(window)
        heights[~footprint_mask] = np.nan
        return grid, heights


def _build_footprint_chunk(mask: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> tiles.Chunk:
    """Return the blocks with a pixel in `mask`, as a chunk without points: tiles must also cover roofs and ponds."""
    block_columns, column_starts = np.unique(columns, return_index=True)
    block_rows, row_starts = np.unique(rows, return_index=True)
    row, column = np.nonzero(np.logical_or.reduceat(np.logical_or.reduceat(mask, column_starts, axis=1), row_starts))
    counts = np.zeros(len(row), np.int64)
    return tiles.Chunk(Path(), np.column_stack([block_columns[column], block_rows[row]]), counts, counts)


def _classify_gaps(survey: Survey, unclassified_indices: list[int], ground: _GroundStore) -> None:
    """Add to `ground` the default method's ground points in the unclassified files and in the coverage gaps."""
    gap_keys = ground.coverage.find_gaps()
    if not (len(gap_keys) or unclassified_indices):
        return
    log.info(f"Some areas have no ground; classifying them with {DEFAULT_METHOD}")
    chunks: list[tiles.Chunk] = []
    for file_index, file in enumerate(survey.files):
        roles = get_class_roles(file, ground.classes)
        for xyz, _, classes in iterate_valid_chunks(file, survey.scale, roles):
            query_mask = np.isin(roles[classes], (UNLABELLED, OVERLAP))
            if file_index not in unclassified_indices:
                query_mask &= np.isin(ground.coverage.compute_keys(xyz), gap_keys)
            ids = np.where(query_mask, QUERY_FLAG, 0)  # no labels are written back, so the ids need no index
            chunks.append(tiles.save_chunk(ground.scratch / f"points_{len(chunks)}", xyz, ids))
    plan = list(tiles.plan_tiles(chunks))
    for tile in show_progress(plan, "classifying"):
        xyz, _, _, ground_mask = classify_tile(tile, chunks, len(plan) == 1, DEFAULT_METHOD, {})
        ground.add_points(xyz[ground_mask])
