"""`opengf sweep`: one papermill run per combination of parameter values, and the runs' tables concatenated."""

import hashlib
import itertools
import json
import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from contextvars import Context
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd
from filelock import FileLock, Timeout

from opengf_lib.cluster import connect_cluster
from opengf_lib.errors import InputError, parse_scalar
from opengf_lib.paths import PACKAGE, describe_file_state, hash_file, list_files_recursively, write_if_changed
from opengf_lib.runtime import show_progress
from opengf_lib.study import runner
from opengf_lib.study.parameters import NOTEBOOKS, Parameters, format_directory_name, read_declared_parameters
from opengf_lib.study.provenance import describe_cpu, hash_notebook_code

MAX_COMBINATIONS = 1000
MANIFEST = "opengf-sweep.json"
FORMULA = r"'*[=+\-@\t\r]"  # a spreadsheet evaluates such a cell; matching apostrophes makes the escape reversible

log = logging.getLogger(__name__)


@dataclass
class Combination:
    """One run of a sweep: its swept `values`, the `parameters` to inject, and a checksum of its other inputs."""

    notebook: Path
    values: Parameters
    parameters: Parameters
    directory: Path
    input_checksum: str

    def is_finished(self, code_checksum: str) -> bool:
        try:
            record = json.loads(runner.get_record_path(self.notebook, self.directory).read_bytes())
        except OSError, ValueError:
            return False
        checksums = record.get("code"), record.get("inputs")
        return checksums == (code_checksum, self.input_checksum) and (self.directory / "results").is_dir()

    def execute_notebook(self, provenance: dict[str, Any]) -> None:
        (self.directory / "results").mkdir(parents=True, exist_ok=True)
        runner.get_record_path(self.notebook, self.directory).unlink(missing_ok=True)
        for path in self.directory.glob("results/*.csv"):  # edited code may no longer write them
            path.unlink()
        record = provenance | {"hardware": describe_cpu(), "inputs": self.input_checksum}
        runner.run_notebook(self.notebook, self.parameters, self.directory, record, {})


def run_sweep(
    notebook: str | int | Path,
    grid: Mapping[str, Collection[Any]],
    output_directory: str | Path,
    overrides: Parameters | None = None,
    *,
    profile: str = "laptop",
    scheduler: str | None = None,
) -> Path:
    """Run a notebook once per combination of values, and concatenate its tables.

    A finished combination is skipped unless its parameters, its input files, the notebook's code or the library
    have changed.

    Parameters
    ----------
    notebook : the number or name of a study notebook, or the path of any notebook with a `parameters` cell.
    grid : the values of each swept parameter, as in `{"seed": [0, 1]}`.
    output_directory : receives one directory per combination in `runs/`, and the tables in `results/`.
    overrides : parameter values for all combinations.
    profile : the profile that supplies the remaining values.
    scheduler : the address of a Dask cluster whose workers see the notebook and `output_directory`.

    Returns
    -------
    `output_directory`, for `load_sweep`.

    Raises
    ------
    InputError : before any run if a name or value is invalid, and after all runs if a combination has failed.
    """
    source = _find_notebook(str(notebook))
    directory = Path(output_directory).expanduser().resolve()
    runs = _expand_grid(source, grid, overrides or {}, profile)
    if not (directory / MANIFEST).exists() and any([*directory.glob("runs/*"), *directory.glob("results/*")]):
        raise InputError(f"{directory} has runs or results that no sweep wrote. Name another output directory.")
    with ExitStack() as stack:
        client = stack.enter_context(connect_cluster(scheduler)) if scheduler else None
        runner.ensure_writable_cache(directory)
        combinations = _build_combinations(source, runs, list(grid), directory)
        try:
            stack.enter_context(FileLock(directory / f".{MANIFEST}.lock", timeout=0))
        except Timeout:
            raise InputError(f"Another sweep is running in {directory}.") from None
        if client and not all(client.run(lambda: directory.is_dir() and source.is_file()).values()):
            raise InputError(f"Some workers cannot see {directory} or {source}. Both need the same path on all.")
        code_checksum = hash_notebook_code(nbformat.read(source, 4))
        pending = [run for run in combinations if not run.is_finished(code_checksum)]
        log.info(f"{source.stem}: {len(combinations)} combinations, {len(pending)} to run.")
        _write_tables(directory, combinations, code_checksum)  # detects an edited table before the runs
        stack.callback(_write_tables, directory, combinations, code_checksum)  # also after an interrupt
        outcomes = _execute_combinations(pending, runner.describe_run(profile, overrides or {}), client)
        outcomes = show_progress(outcomes, "combinations", total=len(pending))
        failures = [f"{run.values}: {error}" for run, error in outcomes if error]
    if failures:
        summary = f"{len(failures)} of {len(combinations)} combinations failed; the tables omit them."
        raise InputError("\n".join([summary, *failures]))
    if not any(directory.glob("results/*.csv")):
        log.warning(f"{source.name} wrote no table to results/*.csv in its run directory.")
    log.info(f"Finished. The tables are in {directory / 'results'}, and each run in {directory / 'runs'}.")
    return Path(output_directory)


def load_sweep(directory: str | Path) -> dict[str, pd.DataFrame]:
    """Read the concatenated tables of a sweep.

    Parameters
    ----------
    directory : the output directory of `run_sweep` or `opengf sweep`.

    Returns
    -------
    The tables by name, such as `00_scores`, with one column per swept parameter. A list value is JSON text.

    Raises
    ------
    InputError : if `directory` holds no sweep.
    """
    directory = Path(directory).expanduser()
    manifest = _read_manifest(directory)
    tables = {}
    for path in sorted(directory.glob("results/*.csv")):
        if path.name in manifest["tables"]:
            table = pd.read_csv(path)
            if names := manifest["text_parameters"]:  # so that 007 and NA remain text
                table[names] = pd.read_csv(path, usecols=names, dtype=str, na_filter=False)[names]
            tables[path.stem] = table.replace(f"^'({FORMULA})", r"\1", regex=True)
    return tables


def _find_notebook(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    for notebook in runner.find_notebooks([]):
        if name.zfill(2).removesuffix(".ipynb") in (notebook.name[:2], notebook.stem, notebook.stem[3:]):
            return notebook.resolve()
    raise InputError(f"Unknown notebook '{name}': it is neither a file nor the number or name of a study notebook.")


def _expand_grid(
    notebook: Path, grid: Mapping[str, Collection[Any]], overrides: Parameters, profile: str
) -> list[Parameters]:
    """Validate all values, and return the complete parameters of each distinct combination."""
    defaults = read_declared_parameters(notebook)
    if not defaults:
        raise InputError(f"{notebook} has no cell tagged 'parameters' with assignments such as seed = 0.")
    for name, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Collection) or len(values) == 0:
            raise InputError(f"The grid needs a list of values for {name}, not {values!r}.")
        if name in overrides:
            raise InputError(f"{name} is both swept and set to a single value.")
    count = math.prod(map(len, grid.values()))
    if count > MAX_COMBINATIONS:
        raise InputError(f"The grid has {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}.")
    common = {name: value for name, value in runner.read_profile(profile).items() if name in defaults}
    common = defaults | common | runner.parse_overrides(overrides, defaults)
    runs = []
    for values in itertools.product(*grid.values()):
        parameters = common | runner.parse_overrides(dict(zip(grid, values, strict=True)), defaults)
        if parameters not in runs:
            runs.append(parameters)
    return runs


def _build_combinations(notebook: Path, runs: list[Parameters], swept: list[str], directory: Path) -> list[Combination]:
    """Resolve each run's corpus and paths, and assign its directory."""
    corpora = {}
    if notebook.parent == NOTEBOOKS.resolve():
        for name in dict.fromkeys(run["corpus"] for run in runs):
            corpora[name] = runner.choose_corpus([(notebook, run) for run in runs if run["corpus"] == name]).name
    library_files = sorted([*PACKAGE.rglob("*.py"), *PACKAGE.glob("weights/*")])
    library_checksums = [hash_file(path) for path in library_files]
    defaults = read_declared_parameters(notebook)
    combinations = []
    for parameters in runs:
        values = {name: parameters[name] for name in swept}
        if parameters.get("corpus") == "auto" and corpora.get("auto") in ("open", "simulated"):
            parameters["corpus"] = corpora["auto"]
        states = []
        if corpora:  # a study notebook, whose corpus and predictions may be directories that change
            paths = map(Path, [parameters["corpus"], *parameters.get("predictions", {}).values()])
            files = [file for path in paths if path.is_absolute() for file in list_files_recursively(path)]
            states += [describe_file_state(file) for file in files if directory not in file.parents]
        for name in (*runner.PATH_PARAMETERS, "checkpoints"):
            if parameters.get(name) and runner.is_study_notebook(parameters):
                path = Path(parameters[name]).expanduser().absolute()  # a new run directory has no checkpoints
                parameters[name] = str(path)
                files = list_files_recursively(path) if path.is_dir() else [path]
                states += [
                    describe_file_state(file) for file in files if file.exists() and directory not in file.parents
                ]
        checksum = hashlib.sha256(repr((library_checksums, states)).encode()).hexdigest()
        # Defaults are not injected: papermill would turn a tuple or a set into a string.
        injected = {name: value for name, value in parameters.items() if name == "out" or value != defaults[name]}
        # The name ends in a checksum of the parameters, so a grid with an additional axis finds the run too.
        name = format_directory_name(values, [notebook.name, injected])
        run_directory = next(directory.glob(f"runs/*-{name.rpartition('-')[2]}"), directory / "runs" / name)
        combinations.append(Combination(notebook, values, injected, run_directory, checksum))
    return combinations


def _execute_combinations(
    combinations: list[Combination], provenance: dict[str, Any], client: Any
) -> Iterator[tuple[Combination, BaseException | None]]:
    """Yield each combination when it ends, with its error or None."""
    if client:
        from distributed import as_completed

        futures = {client.submit(_execute_on_worker, run, provenance, pure=False): run for run in combinations}
        for future in as_completed(futures, loop=client.loop):
            yield futures[future], future.exception()
        return
    for run in combinations:
        try:
            run.execute_notebook(provenance)
        except (InputError, RuntimeError) as error:  # RuntimeError: the kernel did not start
            yield run, error
        else:
            yield run, None


def _execute_on_worker(combination: Combination, provenance: dict[str, Any]) -> None:
    # Jupyter keeps its event loop in a context variable, which the threads of an in-process worker would share.
    Context().run(combination.execute_notebook, provenance)


def _read_manifest(directory: Path) -> dict[str, Any]:
    try:
        return json.loads((directory / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{directory} holds no sweep: cannot read {MANIFEST}.") from error


def _write_tables(directory: Path, combinations: list[Combination], code_checksum: str) -> None:
    """Replace the sweep's tables with those of the finished combinations."""
    parts: dict[str, list[tuple[Parameters, pd.DataFrame]]] = {}
    for run in combinations:
        for path in sorted(run.directory.glob("results/*.csv")) if run.is_finished(code_checksum) else []:
            try:
                parts.setdefault(path.name, []).append((run.values, pd.read_csv(path, dtype=str, na_filter=False)))
            except ValueError as error:
                log.warning(f"The tables omit {path}: {error}")
    contents = {name: _concatenate_tables(tables).encode() for name, tables in parts.items() if tables}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    previous = _read_manifest(directory)["tables"] if (directory / MANIFEST).exists() else {}
    replaced = [path for path in directory.glob("results/*.csv") if path.name in previous | checksums]
    for path in replaced:
        if hash_file(path) not in (previous.get(path.name), checksums.get(path.name)):
            raise InputError(f"{path} was edited, or not written by a sweep. Move it, and run the sweep again.")
    for path in replaced:
        if path.name not in contents:
            path.unlink()
    for name, content in contents.items():
        write_if_changed(directory / "results" / name, content)
    text_parameters = [name for name, value in combinations[0].values.items() if isinstance(value, str)]
    runs = {run.directory.name: run.values for run in combinations}
    manifest = {"tables": checksums, "text_parameters": text_parameters, "runs": runs}
    write_if_changed(directory / MANIFEST, json.dumps(manifest, indent=1, default=str).encode())


def _concatenate_tables(parts: list[tuple[Parameters, pd.DataFrame]]) -> str:
    """Return the tables as one CSV text, with the swept parameters as the first columns."""
    table = pd.concat([part for _, part in parts], ignore_index=True).fillna("")
    for index, name in enumerate(parts[0][0]):
        values = [run_values[name] for run_values, part in parts for _ in range(len(part))]
        cells = [json.dumps(value) if isinstance(value, list) else str(value) for value in values]
        if name in table:
            column = table.pop(name)
            is_duplicate = list(column) == cells or list(map(parse_scalar, column)) == values
            if not is_duplicate:
                new_name = f"table_{name}"
                while new_name in table or new_name in parts[0][0]:
                    new_name += "_"
                table[new_name] = column
        table.insert(index, name, cells)
    return table.map(_format_cell).to_csv(index=False, lineterminator="\r\n")  # so a cell with \r is quoted too


def _format_cell(cell: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if re.match(FORMULA, cell) and isinstance(parse_scalar(cell), str) else cell
