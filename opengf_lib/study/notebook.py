"""`start_run` and `Run`: a notebook's entry point, and its tables and figures with their provenance."""

import io
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Image, display
from matplotlib.figure import Figure

from opengf_lib import __version__
from opengf_lib.cache import Key
from opengf_lib.datasets.corpus import USER_CORPUS, Corpus, load_corpus
from opengf_lib.errors import InputError
from opengf_lib.metrics import SCORE_LABELS
from opengf_lib.stored import Result
from opengf_lib.study.evaluator import Evaluator
from opengf_lib.study.inputs import list_inputs
from opengf_lib.study.parameters import get_output_directory, parse_kernel_parameters, parse_parameter
from opengf_lib.study.provenance import describe_cpu, get_versions
from opengf_lib.study.run_cache import RunCache
from opengf_lib.study.trainer import Trainer, TrainingResult

SIMULATED_WARNING = "SIMULATED DATA: this run measures simulated lidar, not real surveys."
MARKER_FILE = ".made-by-a-run"
CODE_SPAN_OR_MARKUP = r"(?P<code>(?<!`)(`+)(?!`).+?(?<!`)\2(?!`))|[<\\]|\](?=\()"
MAX_PNG_BYTES = 100_000  # larger figures are displayed as JPEG, to keep notebooks small


@dataclass
class Run:
    """One execution of a notebook, created by `start_run`. Its methods write the outputs.

    Attributes
    ----------
    notebook : str
        The two digits that prefix the output file names.
    directory : Path
        The output directory.
    origin : dict
        The corpus name, profile, seed and version, recorded in every table.
    seeds : set of int
        The run's seed and those of its trials and sweeps, recorded on every figure.
    corpus : Corpus
    cache : RunCache
    evaluator : Evaluator
    trainer : Trainer
    """

    notebook: str
    directory: Path
    origin: dict[str, Any]
    seeds: set[int]
    corpus: Corpus
    cache: RunCache
    evaluator: Evaluator
    trainer: Trainer

    @property
    def stamp(self) -> str:
        """The provenance line of a figure. It has no version, so an unchanged figure keeps its bytes."""
        noun = "seeds" if len(self.seeds) > 1 else "seed"
        seeds = ", ".join(map(str, sorted(self.seeds)))
        return f"{self.corpus.name} corpus, {self.origin['profile']} profile, {noun} {seeds}"

    def prepare_path(self, subdirectory: str, name: str) -> Path:
        """Create `subdirectory` in the output directory, and return the path of `name` in it."""
        (self.directory / subdirectory).mkdir(parents=True, exist_ok=True)
        return self.directory / subdirectory / name

    def reset_directory(self, name: str) -> Path:
        """Return an empty subdirectory of the output directory. Raise InputError if it exists but no run created it."""
        directory = self.directory / name
        if directory.exists():
            if not (directory / MARKER_FILE).exists():
                raise InputError(f"{directory} was not created by a run, so it is not deleted. Choose another `out`.")
            shutil.rmtree(directory)
        self.prepare_path(name, MARKER_FILE).touch()
        return directory

    def save_table(self, table: pd.DataFrame, name: str) -> None:
        """Write `table` to results/, filling in missing corpus, profile, seed, version and hardware values."""
        origin = self.origin | {"hardware": describe_cpu()}
        table = table.assign(**{key: value for key, value in origin.items() if key not in table}).fillna(origin)
        table.to_csv(self.prepare_path("results", f"{self.notebook}_{name}.csv"), index=False, float_format="%.6g")

    def save_weights(self, result: TrainingResult, name: str) -> Path:
        """Write the checkpoint of a training to weights/, and return its path."""
        from opengf_lib.training.checkpoints import save_network

        path = self.prepare_path("weights", f"{name}.safetensors")
        save_network(path, result.network, result.record)
        best_accuracy = float(result.history["validation_oa"].max())
        row = {"weights": path.name, "validation_oa": best_accuracy, "hardware": result.hardware}
        self.cache.keep_result(Key("trainings", result.config), Result([row], commit=result.commit))
        return path

    def save_figure(self, figure: Figure, name: str, alt: str = "") -> None:
        """Stamp `figure`, write it to figures/ and display it with the alt text `alt`, or `name` if that is empty."""
        if self.corpus.name == "simulated":
            figure.text(0, 1.015, SIMULATED_WARNING, va="bottom", size=9, color="firebrick", weight="bold")
        figure.text(1, 1.015, self.stamp, ha="right", va="bottom", size=7, color="0.35")
        path = self.prepare_path("figures", f"{self.notebook}_{name}.png")
        # The default Software entry holds matplotlib's version.
        figure.savefig(path, bbox_inches="tight", metadata={"Description": self.stamp, "Software": None})
        plt.close(figure)
        data, image_format = path.read_bytes(), "png"
        if len(data) > MAX_PNG_BYTES:
            buffer = io.BytesIO()
            plt.imsave(buffer, plt.imread(path), format="jpeg", pil_kwargs={"quality": 65, "optimize": True})
            data, image_format = buffer.getvalue(), "jpeg"
        display(Image(data, format=image_format, alt=alt or name.replace("_", " ")))

    def show_finding(self, text: str) -> None:
        """Display `text` as a Markdown paragraph labelled "Finding". HTML, links and images in it stay text."""
        label = "Finding (simulated data)" if self.corpus.name == "simulated" else "Finding"
        plain = f"**{label}.** {' '.join(text.split())}"
        markdown = re.sub(CODE_SPAN_OR_MARKUP, lambda match: match["code"] or f"&#{ord(match[0])};", plain)
        display({"text/markdown": markdown, "text/plain": plain}, raw=True)

    def close(self) -> None:
        """Write the publishable results to stored/, and print the hardware and library versions."""
        self.cache.write_publishable(self.reset_directory(f"stored/{self.notebook}"))
        versions = ", ".join(f"{name} {version}" for name, version in get_versions().items())
        print(f"{describe_cpu()}; {versions}")


def start_run(
    notebook: str,
    corpus: str | Corpus | None = "auto",
    profile: str = "laptop",
    seed: int = 0,
    out: str = "",
    retrain: bool = False,
    only: Collection[str] | None = None,
) -> Run:
    """Validate the running notebook's parameters, load its corpus and print the corpus's name.

    Parameters
    ----------
    notebook : str
        The two digits that start the notebook's file name.
    corpus : str, Corpus or None
        auto, open, opengf or simulated; or None, for a notebook on the user's files.
    profile : str
        Recorded on every table and figure.
    seed : int
        Recorded likewise. It also seeds the tuning of the filters.
    out : str
        The output directory; a directory under runs/ if empty.
    retrain : bool
        Recompute results even if they are stored or cached.
    only : collection of str, optional
        Limits the open corpus to these sites.

    Returns
    -------
    Run

    Raises
    ------
    InputError
        If a notebook parameter is invalid, or the corpus cannot be loaded.
    """
    parameters = parse_kernel_parameters(notebook)
    # The arguments were evaluated before that conversion, and papermill may have passed them as text.
    seed = parse_parameter("seed", seed, 0)
    cache = RunCache(parse_parameter("retrain", retrain, False))
    directory = get_output_directory(notebook, out, parameters)
    if isinstance(corpus, str):
        corpus = load_corpus(corpus, only, list_inputs(notebook, parameters) if parameters else [])
    corpus = corpus or Corpus(USER_CORPUS, {}, {})
    origin = {"corpus": corpus.name, "profile": profile, "seed": seed, "version": __version__}
    evaluator = Evaluator(cache, corpus, directory, seed)
    seeds = {seed}
    run = Run(notebook, directory, origin, seeds, corpus, cache, evaluator, Trainer(evaluator, seeds))
    if corpus.name == "simulated":
        print(SIMULATED_WARNING, corpus.fallback_reason)
    print(run.stamp)
    return run


def format_table(table: pd.DataFrame) -> pd.DataFrame:
    """Format a results table for display.

    Parameters
    ----------
    table : DataFrame

    Returns
    -------
    DataFrame
        A copy rounded to two decimals, with labels and units for score columns, and a dash for missing values.
    """
    formatted: Any = table.round(2)
    if "seconds" in formatted:
        formatted["seconds"] = table["seconds"].map("{:7.2f} s".format)
    incomplete = formatted.columns[formatted.isna().any()]
    formatted[incomplete] = formatted[incomplete].map(lambda value: "–" if pd.isna(value) else f"{value:.2f}")
    return formatted.rename(columns=SCORE_LABELS | {"seconds": "time"})
