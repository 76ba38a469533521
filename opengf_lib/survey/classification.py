"""`opengf classify`: sort the points into blocks, classify each tile, and copy each file with its new classes."""

import hashlib
import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np

from opengf_lib import methods
from opengf_lib.cluster import Workers, get_result, open_workers
from opengf_lib.io.crs import SpatialReference
from opengf_lib.io.points import GROUND, UNCLASSIFIED, PointFile
from opengf_lib.paths import describe_file_state, write_atomically
from opengf_lib.runtime import release_free_memory
from opengf_lib.source import hash_source
from opengf_lib.survey import tiles
from opengf_lib.survey.classes import OVERLAP, UNLABELLED, get_class_roles
from opengf_lib.survey.coverage import find_uncovered_overlap
from opengf_lib.survey.files import (
    Survey,
    collect_errors,
    iterate_valid_chunks,
    list_input_files,
    map_output_paths,
    open_survey,
)
from opengf_lib.survey.outputs import Output, create_scratch, remove_stale_scratch

# The bits of a point id, from the highest: the file index, the point index in the file, and the flags.
INDEX_BITS, FLAG_BITS = 40, 2
QUERY_FLAG, OVERLAP_FLAG = 2, 1
MAX_CONCURRENT_TILE_POINTS = 4_500_000  # with the buffer: two such tiles keep the process under 2 GB

log = logging.getLogger(__name__)
# A filter uses every core, and its tile dominates the memory of the process. malloc keeps one arena per thread,
# so a lock would not bound the memory: a Dask worker classifies all tiles on one thread.
_filter_executor = ThreadPoolExecutor(1)

type _Plan = list[tuple[dict[int, int], tiles.Tile, list[tiles.Chunk]]]


@dataclass(frozen=True)
class _Job:
    """The arguments common to all tasks."""

    method: str
    parameters: dict[str, Any]
    reset: bool
    srs: SpatialReference
    scale: np.ndarray
    scratch: Path
    is_local: bool


def classify_files(
    inputs: Sequence[Path | str],
    output: Path | str,
    method: str = methods.DEFAULT_METHOD,
    *,
    units: str | None = None,
    z_units: str | None = None,
    reset: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    denoise: bool = True,
    **parameters: Any,
) -> list[Path]:
    """Write a copy of each file in which only the classes differ, and return the paths of the copies.

    Classes 0, 1 and 2, and overlap that no other point covers, become 1 or 2. Up-to-date copies are not rewritten.

    Parameters
    ----------
    inputs : point files or directories, which form one survey.
    output : a directory or, for one input file, a file.
    method, denoise, **parameters : as in `classify`.
    units, z_units : "m", "ft" or "us-ft". They override the files' unit of all three axes, and of z.
    reset : reclassify every class.
    overwrite : also replace a file that is not the unedited output of the same input.
    scheduler : the address of a Dask cluster.

    Raises
    ------
    InputError
        If an argument is invalid or, after the other files are written, if a file is damaged.
    """
    start_time = time.perf_counter()
    parameters["denoise"] = denoise
    methods.configure_method(method, **parameters)  # rejects an invalid name or value before any file is read
    if method in methods.LEARNED:  # a worker may have another working directory
        parameters["checkpoint"] = methods.get_checkpoint_path(method, parameters.get("checkpoint")).resolve()
    sources = list_input_files(inputs)
    targets = map_output_paths([path.absolute() for path in sources] if scheduler else sources, Path(output))
    survey = open_survey(list(targets), units, z_units)
    run_key = _compute_run_key(list(targets), method, parameters, units, z_units, reset)
    paths = [targets[file.path] for file in survey.files]
    outputs = [Output(targets[file.path], [file.path], run_key) for file in survey.files]
    pending = {index: target for index, target in enumerate(outputs) if not target.is_current()}
    for target in pending.values():
        target.require_replaceable(overwrite)
    remove_stale_scratch(paths[0].parent)
    class_counts: dict[int, np.ndarray] = {}
    if pending:
        with create_scratch(paths[min(pending)]) as scratch, open_workers(scheduler, scratch) as workers:
            job = _Job(method, parameters, reset, survey.srs, survey.scale, scratch, not scheduler)
            class_counts = _run_job(job, survey, pending, workers)
    for index, (ground, non_ground, unchanged) in class_counts.items():
        log.info(f"{paths[index]}: {ground:,} ground, {non_ground:,} non-ground, {unchanged:,} kept their class")
    log.info(
        f"{len(class_counts)} written ({sum(map(sum, class_counts.values())):,} points), "
        f"{len(paths) - len(pending)} already up to date, {len(survey.failures)} failed, "
        f"in {time.perf_counter() - start_time:.1f} s"
    )
    survey.raise_failures()
    return paths


def classify_tile(
    tile: tiles.Tile, chunks: list[tiles.Chunk], is_only_tile: bool, method: str, parameters: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the coordinates, ids, query mask and ground mask of a tile and its buffer.

    The query points are those in `tile` whose id has QUERY_FLAG, except overlap that other points cover.
    """
    release_free_memory()
    near, far = map(tiles.count_blocks, methods.get_context_radii(method, **parameters))
    xyz, ids, query_mask = tiles.gather_tile(tile, chunks, near, far)
    release_free_memory()
    query_mask &= (ids & QUERY_FLAG).astype(bool) & (is_only_tile or len(xyz) >= methods.MIN_POINTS)
    if not query_mask.any():
        return xyz, ids, query_mask, query_mask
    overlap_mask = (ids & OVERLAP_FLAG).astype(bool)
    if overlap_mask.any():
        query_mask[overlap_mask] &= find_uncovered_overlap(xyz, overlap_mask)
    predictor = methods.configure_method(method, **parameters)
    return xyz, ids, query_mask, methods.classify_partitions(predictor, xyz, query_mask)


def _run_job(job: _Job, survey: Survey, pending: dict[int, Output], workers: Workers) -> dict[int, np.ndarray]:
    """Write the `pending` outputs, and return their class counts by file index. Add errors to `survey.failures`."""
    for index in pending:
        survey.files[index].spool_path = job.scratch / f"records_{index}"
    read_tasks = [workers.submit_io(partial(_read_file, job, index, file)) for index, file in enumerate(survey.files)]
    chunks: list[tiles.Chunk] = []
    label_tasks: dict[int, list[tuple[int, Any]]] = {}
    for index, (file_chunks, failures) in enumerate(workers.gather_results(read_tasks, "reading")):
        survey.failures += failures
        if not failures:
            chunks += file_chunks
            if index in pending:
                label_tasks[index] = []
    if survey.failures:
        for output in pending.values():
            output.run_key = ""  # an output that lacked the context of a neighbouring file is never up to date
    plan = _plan_tiles(job, chunks)
    is_concurrent = _allows_concurrent_tiles(job, plan)
    for tile_index, (first_ids, tile, nearby_chunks) in enumerate(plan):
        if file_indices := first_ids.keys() & label_tasks.keys():
            path = job.scratch / f"ground_{tile_index}.npy"
            save_labels = partial(_save_labels, job, path, tile, nearby_chunks, len(plan) == 1)
            task = workers.submit_compute(save_labels, is_concurrent)
            for index in file_indices:
                label_tasks[index].append((first_ids[index], task))
    write_tasks = [
        workers.submit_io(partial(_write_file, job, index, survey.files[index], pending[index]), tasks)
        for index, tasks in label_tasks.items()
    ]
    results = dict(zip(label_tasks, workers.gather_results(write_tasks, "filtering and writing"), strict=True))
    survey.failures += [failure for _, failures in results.values() for failure in failures]
    return {index: counts for index, (counts, failures) in results.items() if not failures}


def _plan_tiles(job: _Job, chunks: list[tiles.Chunk]) -> _Plan:
    """Return (first ids, tile, chunks within its buffer) for each tile, in the order that the writers need them.

    The first ids map each file index to the first id of the file's first chunk that has points in the tile.
    """
    bounds = np.array([[chunk.blocks.min(axis=0), chunk.blocks.max(axis=0)] for chunk in chunks])
    margin = tiles.count_blocks(methods.get_context_radii(job.method, **job.parameters)[1])
    plan = []
    for tile in tiles.plan_tiles(chunks):
        intersects = ((bounds[:, 1] >= tile.low - margin) & (bounds[:, 0] < tile.high + margin)).all(axis=1)
        nearby_chunks = [chunks[i] for i in np.flatnonzero(intersects)]
        first_ids: dict[int, int] = {}
        for chunk in nearby_chunks:
            if tile.contains_blocks(chunk.blocks).any():
                first_ids.setdefault(chunk.first_id >> (INDEX_BITS + FLAG_BITS), chunk.first_id)
        plan.append((first_ids, tile, nearby_chunks))
    return sorted(plan, key=lambda entry: min(entry[0].values()))


def _allows_concurrent_tiles(job: _Job, plan: _Plan) -> bool:
    """Return whether to classify two tiles at a time. On a CPU, half of ReliefNet's work on a tile is serial."""
    if job.method != "reliefnet" or not job.is_local or len(plan) < 2 or numba.get_num_threads() < 2:
        return False
    from opengf_lib.reliefnet.onnx_backend import is_cpu_device

    near, far = map(tiles.count_blocks, methods.get_context_radii(job.method))
    return is_cpu_device(job.parameters.get("device", "auto")) and all(
        tiles.estimate_point_count(tile, chunks, near, far) <= MAX_CONCURRENT_TILE_POINTS for _, tile, chunks in plan
    )


def _compute_ids(file_index: int, point_indices: Any) -> Any:
    return ((file_index << INDEX_BITS) + point_indices) << FLAG_BITS


def _read_file(job: _Job, file_index: int, file: PointFile) -> tuple[list[tiles.Chunk], list[str]]:
    """Save the valid points of `file` in the scratch directory. Return the chunks and the error messages."""
    chunks: list[tiles.Chunk] = []
    failures: list[str] = []
    with collect_errors(failures), ThreadPoolExecutor(1) as executor:
        save_tasks: list[Future[tiles.Chunk]] = []
        roles = get_class_roles(file)
        flags = np.where((roles == OVERLAP) & (not job.reset), QUERY_FLAG | OVERLAP_FLAG, QUERY_FLAG)
        for xyz, indices, classes in iterate_valid_chunks(file, job.scale, roles):
            ids = _compute_ids(file_index, indices) | flags[classes]
            if save_tasks:  # one chunk is saved while the next is read
                save_tasks[-1].result()
            save_tasks.append(executor.submit(tiles.save_chunk, job.scratch / f"points_{ids[0]}", xyz, ids))
        chunks = [task.result() for task in save_tasks]
    return chunks, failures


def _save_labels(job: _Job, path: Path, tile: tiles.Tile, chunks: list[tiles.Chunk], is_only_tile: bool) -> Path:
    """Save the sorted ids of the tile's ground and uncovered overlap, with the new class in their flag bits."""
    arguments = tile, chunks, is_only_tile, job.method, job.parameters
    if job.is_local:
        _, ids, query_mask, ground_mask = classify_tile(*arguments)
    else:
        _, ids, query_mask, ground_mask = _filter_executor.submit(classify_tile, *arguments).result()
    saved_mask = ground_mask | (query_mask & (ids & OVERLAP_FLAG).astype(bool))
    labels = ids[saved_mask] >> FLAG_BITS << FLAG_BITS | np.where(ground_mask[saved_mask], GROUND, UNCLASSIFIED)
    # A cluster may repeat this task while another worker reads its first result.
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, labels)
    return path


def _write_file(
    job: _Job, file_index: int, file: PointFile, output: Output, label_tasks: list[tuple[int, Any]]
) -> tuple[np.ndarray, list[str]]:
    """Write the classified copy of `file`. Return its ground, non-ground and other counts, and the error messages.

    `label_tasks` holds each tile's first id and its `_save_labels` task, so a chunk waits only for tiles it can touch.
    """
    counts = np.zeros(3, np.int64)
    roles = get_class_roles(file)
    is_reclassified = job.reset | (roles == UNLABELLED) | (np.arange(256) == GROUND)

    def relabel_chunk(start: int, classes: np.ndarray) -> np.ndarray:
        id_range = _compute_ids(file_index, np.array([start, start + len(classes)]))
        query_mask = is_reclassified[classes]
        predicted = np.full(len(classes), UNCLASSIFIED, np.uint8)
        for path in [get_result(task) for first_id, task in label_tasks if first_id < id_range[1]]:
            labels = np.load(path, mmap_mode="r")
            labels = labels[slice(*np.searchsorted(labels, id_range))]
            indices = (labels - id_range[0]) >> FLAG_BITS
            predicted[indices] = labels & (2**FLAG_BITS - 1)
            query_mask[indices] |= roles[classes[indices]] == OVERLAP
        classes = np.where(query_mask, predicted, classes)
        counts[:] += [np.count_nonzero(mask) for mask in (classes == GROUND, classes == UNCLASSIFIED, classes > GROUND)]
        return classes

    failures: list[str] = []
    # The temporary file is in the scratch directory, so that a killed worker leaves nothing next to the outputs.
    with collect_errors(failures), output.write_atomically(job.scratch) as path, path.open("w+b") as stream:
        file.write_copy(stream, output.path.suffix.lower(), relabel_chunk, job.srs)
    if file.spool_path:
        file.spool_path.unlink(missing_ok=True)
    return counts, failures


def _compute_run_key(sources: list[Path], method: str, parameters: dict[str, Any], *options: object) -> str:
    """Hash everything that determines the outputs. Each depends on all `sources`, since neighbours give context."""
    if not isinstance(method, str):  # the source of a function is not tracked, so its output is never up to date
        return str(time.time_ns())
    files = [*sources, parameters["checkpoint"]] if method in methods.LEARNED else sources
    source_hash = hash_source(__name__, *methods.list_source_modules(method))
    values = [source_hash, method, sorted(parameters.items()), options, list(map(describe_file_state, files))]
    return hashlib.sha256(repr(values).encode()).hexdigest()
