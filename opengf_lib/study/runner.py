"""`opengf study`: plan the notebooks' parameters, and execute them with papermill into a run directory."""

import json
import logging
import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import nbformat
import yaml

from opengf_lib.errors import InputError, require_known
from opengf_lib.paths import STUDY_STARTED, get_cache_directory, get_mirror_directory
from opengf_lib.study.parameters import NOTEBOOKS, RULES, Parameters, parse_parameter, read_declared_parameters
from opengf_lib.study.provenance import describe_cpu, get_commit, get_versions, hash_notebook_code

PATH_PARAMETERS = ("survey", "labelled")
OPTION_PARAMETERS = {"out", "profile", "scheduler"}  # each has a separate command-line option

log = logging.getLogger(__name__)


def read_profile(name: str) -> Parameters:
    """Return a profile's parameters. The optional key `departures` lists where it differs from the papers."""
    profiles = {path.stem: path for path in (NOTEBOOKS / "profiles").glob("*.yaml")}
    require_known("profile", name, profiles)
    return yaml.safe_load(profiles[name].read_bytes())


def find_notebooks(names: Sequence[str]) -> list[Path]:
    """Return, in order, the study's notebooks with these numbers or names, or all if `names` is empty."""
    notebooks = {path.name[:2]: path for path in sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))}
    numbers = [Path(name).name.partition("_")[0].zfill(2) for name in names]
    for number in numbers:
        require_known("notebook", number, notebooks)
    return [path for number, path in notebooks.items() if number in numbers or not numbers]


def is_study_notebook(parameters: Parameters) -> bool:
    """Return whether a notebook is the study's or derived from one. In any other, `width` may mean anything."""
    return {"profile", "out"} <= parameters.keys()


def parse_overrides(overrides: Parameters, defaults: Parameters) -> Parameters:
    """Convert `overrides` to the types of `defaults`. Raise InputError for an unknown name or an invalid value."""
    is_study = is_study_notebook(defaults)
    reserved = OPTION_PARAMETERS if is_study else {"out"}
    parsed = {}
    for name, value in overrides.items():
        if name in reserved:
            raise InputError(f"Give {name} as --{name}, not as a notebook parameter.")
        require_known("parameter", name, defaults.keys() - reserved)
        parsed[name] = parse_parameter(name, value, defaults[name], RULES if is_study else {})
        if is_study and name.endswith("dataset"):
            from opengf_lib.datasets.corpus import require_dataset

            require_dataset(value)
        if is_study and name in PATH_PARAMETERS and parsed[name]:
            # Kernels start in the run directory, but the path is relative to the caller's working directory.
            parsed[name] = str(Path(parsed[name]).expanduser().absolute())
    return parsed


def plan_study(profile: str, only: Sequence[str], overrides: Parameters) -> dict[Path, Parameters]:
    """Return each notebook to run, with the value of every parameter."""
    declared = {path: read_declared_parameters(path) for path in find_notebooks(only)}
    values = read_profile(profile) | parse_overrides(overrides, _merge_parameters(declared))
    return {
        path: {name: values.get(name, default) for name, default in defaults.items()}
        for path, defaults in declared.items()
    }


def run_study(
    profile: str = "laptop",
    only: Sequence[str] = (),
    overrides: Parameters | None = None,
    out: Path | None = None,
    *,
    dry_run: bool = False,
    scheduler: str | None = None,
) -> Path:
    """Run the study's notebooks in order, and build their site unless `OPENGF_SITE` is 0.

    Parameters
    ----------
    profile : smoke, laptop, reference or paper.
    only : the numbers of the notebooks to run; all if empty.
    overrides : parameter values that replace the profile's.
    out : the run directory; `runs/<profile>` by default.
    dry_run : validate and log the plan, and run nothing.
    scheduler : the address of a Dask cluster for the training runs of notebooks 07 and 08.

    Returns
    -------
    The run directory.

    Raises
    ------
    InputError : if a name or value is invalid, or a notebook fails.
    """
    plan = plan_study(profile, only, overrides or {})
    directory = Path(out or Path("runs") / profile)
    if (directory / "notebooks").resolve() == NOTEBOOKS.resolve():
        raise InputError(f"A run in {directory} would replace the study's own notebooks. Name another directory.")
    for departure in read_profile(profile).get("departures", []):
        log.info(f"Departure from the paper: {departure}")
    if scheduler:
        _assign_scheduler(plan, scheduler)
    if not dry_run:
        ensure_writable_cache(directory)
    corpora = _choose_corpora(plan, dry_run, require_all=bool(only))
    plan = {notebook: parameters for notebook, parameters in plan.items() if notebook in corpora}
    if dry_run:
        _log_plan(plan, next(iter(corpora.values())))
        return directory
    provenance = describe_run(profile, overrides or {})
    environment = {STUDY_STARTED: str(time.time())}
    for index, (notebook, parameters) in enumerate(plan.items(), 1):
        log.info(f"[{index}/{len(plan)}] {notebook.stem}")
        corpus = corpora[notebook]
        record = provenance | {"corpus": corpus.name, "data": corpus.checksums}
        resolved = {"corpus": corpus.name} if corpus.name in ("open", "simulated") else {}  # replaces auto
        try:
            run_notebook(notebook, parameters | resolved, directory, record, environment)
        except InputError:
            _update_site(directory)  # the notebooks before this one have new outputs
            raise
    location = directory / "html" / "index.html" if _update_site(directory) else directory / "notebooks"
    suffix = " on SIMULATED data" if corpus.name == "simulated" else ""
    log.info(f"Finished{suffix}. Read it in {location}; results and figures are in {directory}.")
    return directory


def _update_site(directory: Path) -> bool:
    """Build the run's site unless `OPENGF_SITE` is 0, and return whether it was built. A failure is only logged."""
    if os.environ.get("OPENGF_SITE") == "0":
        return False
    log.info("Building the site")
    try:
        from opengf_lib.study.site import build_site

        build_site(directory)
    except Exception as error:  # the run's results do not depend on the site
        log.warning(f"The site in {directory / 'html'} was not updated: {error}")
        return False
    return True


def describe_run(profile: str, overrides: Parameters) -> dict[str, Any]:
    """Return the provenance that all notebooks of a run have in common."""
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "profile": profile,
        "overrides": overrides,
        "commit": get_commit(),
        "hardware": describe_cpu(),
        "versions": get_versions(),
    }


def ensure_writable_cache(directory: Path) -> None:
    """Point `OPENGF_CACHE` into `directory` if the cache is not writable."""
    cache_directory = get_cache_directory()
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_directory).close()
    except OSError:
        log.warning(f"The cache {cache_directory} is not writable, so this run uses {directory / 'cache'}.")
        os.environ["OPENGF_CACHE"] = str(directory / "cache")


def _merge_parameters(plan: dict[Path, Parameters]) -> Parameters:
    return {name: value for parameters in plan.values() for name, value in parameters.items()}


def _log_plan(plan: dict[Path, Parameters], corpus: Any) -> None:
    for notebook, parameters in plan.items():
        assignments = [f"{name}={value}" for name, value in parameters.items() if name != "out"]
        log.info(f"{notebook.stem}: {', '.join(assignments)}")
    if corpus and corpus.name == "opengf":
        from opengf_lib.study.estimate import estimate_run

        estimate_run(corpus, plan)


def _assign_scheduler(plan: dict[Path, Parameters], scheduler: str) -> None:
    from opengf_lib.cluster import connect_cluster

    sweeps = [parameters for parameters in plan.values() if "scheduler" in parameters]
    if not sweeps:
        raise InputError("--scheduler is for the sweeps of notebooks 07 and 08, and neither is in this run.")
    with connect_cluster(scheduler):  # an invalid address fails now, not hours into the study
        for parameters in sweeps:
            parameters["scheduler"] = scheduler


def _choose_corpora(plan: dict[Path, Parameters], dry_run: bool, require_all: bool) -> dict[Path, Any]:
    """Return each notebook's corpus. Unless `require_all`, omit a notebook whose manual download is missing."""
    from opengf_lib.datasets.corpus import load_semantic_corpus
    from opengf_lib.datasets.semantic_benchmarks import BENCHMARKS
    from opengf_lib.study.inputs import select_notebooks

    plan = select_notebooks(plan, require_all)
    manual = [path for path, parameters in plan.items() if BENCHMARKS.keys() & set(_list_datasets(parameters))]
    common = {path: parameters for path, parameters in plan.items() if path not in manual}
    corpora = dict.fromkeys(common, choose_corpus(list(common.items()), dry_run) if common else None)
    for notebook in manual:
        try:
            corpora[notebook] = load_semantic_corpus(_list_datasets(plan[notebook]))
        except InputError as error:
            if require_all:
                raise
            log.warning(f"{notebook.stem} is left out. {error}")
    return corpora


def _list_datasets(parameters: Parameters) -> list[str]:
    return [value for name, value in parameters.items() if name.endswith("dataset")]


def choose_corpus(runs: list[tuple[Path, Parameters]], dry_run: bool = False) -> Any:
    """Resolve the corpus once, so that all `runs` use the same, and download their inputs unless `dry_run`."""
    from opengf_lib.datasets.corpus import USER_CORPUS, Corpus, load_corpus, load_semantic_corpus
    from opengf_lib.study.inputs import list_inputs

    name = runs[0][1]["corpus"]
    if all(parameters.get("survey") for _, parameters in runs):
        return Corpus(USER_CORPUS, {}, {})
    if dry_run and name in ("auto", "open"):
        log.info(f"Data: the open corpus, from {get_mirror_directory() or 'downloads'}.")
        return None
    windows = list(dict.fromkeys(pair for path, parameters in runs for pair in list_inputs(path.name[:2], parameters)))
    datasets = [_list_datasets(parameters) for _, parameters in runs]
    if all(datasets):
        corpus = load_semantic_corpus([dataset for names in datasets for dataset in names], name, windows)
    else:
        corpus = load_corpus(name, None if windows else [], windows)
    if corpus.name == "simulated":
        log.warning(f"Running on SIMULATED data, not real lidar. {corpus.fallback_reason}")
    return corpus


def get_record_path(notebook: Path, directory: Path) -> Path:
    """Return the path of the notebook's provenance record, which exists only after a successful run."""
    return directory / "provenance" / f"{notebook.stem.partition('_')[0]}.json"


def run_notebook(
    notebook: Path, parameters: Parameters, directory: Path, record: dict[str, Any], environment: dict[str, str]
) -> None:
    """Execute a notebook into `directory`, and write `record` if it succeeds. Thread-safe."""
    target = directory.resolve() / "notebooks" / notebook.name
    record_path = get_record_path(notebook, directory)
    for path in (target, record_path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
    working_directory = directory
    if "out" in parameters:  # JupyterLab then re-executes the copy into the same directory
        working_directory = target.parent
        parameters = parameters | {"out": ".."}
    start_time = time.perf_counter()
    _execute_notebook(notebook, target, parameters, working_directory, environment)
    seconds = round(time.perf_counter() - start_time, 1)
    record = record | {"code": hash_notebook_code(nbformat.read(target, 4)), "parameters": parameters}
    record_path.write_text(json.dumps(record | {"seconds": seconds}, indent=1, default=str))


def _execute_notebook(
    source: Path, target: Path, parameters: Parameters, working_directory: Path, environment: dict[str, str]
) -> None:
    import papermill
    from jupyter_client.manager import AsyncKernelManager
    from nbclient.exceptions import DeadKernelError
    from traitlets.config import Config

    # The kernel has another working directory, so these paths must be absolute.
    environment = os.environ | environment | {"OPENGF_CACHE": str(get_cache_directory().resolve())}
    if mirror := get_mirror_directory():
        environment["OPENGF_DATA"] = str(mirror.resolve())
    environment["TQDM_DISABLE"] = "1"  # a saved notebook cannot display progress widgets

    class KernelManager(AsyncKernelManager):
        """Set the kernel's directory and environment. papermill would change those of the calling process."""

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            await super().start_kernel(**options | {"cwd": str(working_directory), "env": environment})

    logging.getLogger("papermill").setLevel(logging.ERROR)  # it warns of each widget channel without a front end
    try:
        papermill.execute_notebook(
            *(re.sub(r"([{}])", r"\1\1", str(path)) for path in (source, target)),  # papermill formats both paths
            parameters,
            kernel_name="python3",
            language="python",
            progress_bar={"disable": bool(os.environ.get("TQDM_DISABLE")) or None, "leave": False, "desc": source.stem},
            stderr_file=sys.stderr,  # cost estimates and warnings must appear while the cell runs
            kernel_manager_class=KernelManager,
            config=Config({"KernelManager": {"transport_encryption": "auto"}}),  # the kernel warns without it
        )
    except papermill.PapermillExecutionError as error:
        first_line = error.source.partition("\n")[0]
        raise InputError(
            f"{source.name} failed in cell In [{error.exec_count}] ({first_line}): {error.ename}: {error.evalue}\n"
            f"The traceback is in {target}."
        ) from None
    except DeadKernelError:
        started = [cell.source for cell in nbformat.read(target, 4).cells if cell.metadata.papermill.start_time]
        first_line = started[-1].partition("\n")[0]
        raise InputError(f"{source.name} failed in cell ({first_line}): its kernel died. Out of memory?") from None
