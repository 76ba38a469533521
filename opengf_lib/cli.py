"""The `opengf` command. Each command imports its dependencies lazily, so that `--help` starts fast."""

import atexit
import gc
import logging
import re
import signal
import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from opengf_lib.errors import InputError, parse_scalar

app = typer.Typer(
    help="Ground filtering of airborne lidar, and the OpenGF study.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Inputs = Annotated[
    list[Path],
    typer.Argument(metavar="IN...", help="LAS, LAZ, text, PLY or PCD files, or directories of them: one survey."),
]
Units = Annotated[
    str | None, typer.Option(metavar="m|ft|us-ft", help="The unit of x, y and z; overrides the files' CRS.")
]
ZUnits = Annotated[str | None, typer.Option(metavar="m|ft|us-ft", help="The unit of z alone; overrides --units.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an output that was edited, or not made from this input.")
]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
Profile = Annotated[str, typer.Option(metavar="NAME", help="smoke, laptop, reference or paper.")]
Overrides = Annotated[
    list[str] | None, typer.Option("-p", metavar="NAME VALUE", help="Set a notebook parameter. Repeatable.")
]


@app.command()
def classify(
    inputs: Inputs,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A directory, or a file: .las, .laz, or the input's format.")
    ],
    method: Annotated[
        str, typer.Option(help="reliefnet, ptd, pmf, mcc, csf, smrf, pointnet2, kpconv, randla or scf.")
    ] = "reliefnet",
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A parameter of the method, or denoise=false. Repeatable."),
    ] = None,
    units: Units = None,
    z_units: ZUnits = None,
    overwrite: Overwrite = False,
    reset: Annotated[bool, typer.Option("--reset", help="Reclassify every class, not only 0, 1 and 2.")] = False,
    scheduler: Scheduler = None,
) -> None:
    """Label the ground as class 2 and the rest as class 1. Nothing else in the file changes."""
    from opengf_lib.survey import classify_files

    texts = _parse_pairs(settings, "--set NAME=VALUE")
    parameters: dict[str, Any] = {
        name: text if name == "checkpoint" else parse_scalar(text) for name, text in texts.items()
    }
    options: dict[str, Any] = {"units": units, "z_units": z_units, "reset": reset, "overwrite": overwrite}
    if reserved := parameters.keys() & {"inputs", "output", "method", "scheduler", *options}:
        raise InputError(f"--set is for the method's parameters; {reserved.pop()} has a separate option.")
    classify_files(inputs, output, method.lower(), scheduler=scheduler, **options, **parameters)


@app.command()
def dtm(
    inputs: Inputs,
    output: Annotated[Path, typer.Option("--output", "-o", help="A GeoTIFF (.tif) or a mesh (.ply).")],
    resolution: Annotated[str, typer.Option(metavar="SIZE", help="The pixel size: metres, or as in 3ft.")] = "1",
    classes: Annotated[
        str | None, typer.Option(metavar="2,9", help="The classes of the surface.  [default: the terrain classes]")
    ] = None,
    units: Units = None,
    z_units: ZUnits = None,
    overwrite: Overwrite = False,
) -> None:
    """Build a digital terrain model from the ground points, classifying first where there are none."""
    from opengf_lib.survey import write_terrain

    try:
        codes = None if classes is None else [int(code) for code in classes.split(",")]
    except ValueError as error:
        raise InputError(f"--classes must be class codes separated by commas, as in 2,9, not {classes!r}.") from error
    write_terrain(inputs, output, resolution, units=units, z_units=z_units, classes=codes, overwrite=overwrite)


@app.command()
def score(predicted: Path, reference: Path, units: Units = None, z_units: ZUnits = None) -> None:
    """Score the ground of PREDICTED against REFERENCE: files with the same points, or directories of them."""
    from opengf_lib.metrics import SCORE_LABELS
    from opengf_lib.survey import score_files

    for name, value in score_files(predicted, reference, units=units, z_units=z_units).items():
        print(f"{SCORE_LABELS[name]:<28}{value:8.2f}")


@app.command()
def view(
    inputs: Inputs,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save a .png or .jpg instead.")] = None,
    units: Units = None,
    z_units: ZUnits = None,
    overwrite: Overwrite = False,
) -> None:
    """Show the points in a 3D window, coloured as ground, non-ground and noise."""
    from opengf_lib.survey import view_files

    view_files(inputs, output, units=units, z_units=z_units, overwrite=overwrite)


class _PairedOverrides(TyperCommand):
    """Parse `-p` with two arguments, as papermill does. Typer has no annotation for a repeated pair."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        remaining = iter(args)
        joined = []
        for argument in remaining:
            joined.append(argument)
            if argument == "-p":
                joined.append("=".join(islice(remaining, 2)))
        return super().parse_args(ctx, joined)


@app.command(cls=_PairedOverrides)
def study(
    profile: Profile = "laptop",
    only: Annotated[list[str] | None, typer.Option(metavar="NN", help="Run this notebook only. Repeatable.")] = None,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run directory.  [default: runs/PROFILE]")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and print the plan; run nothing.")] = False,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run sweeps on this Dask cluster.")] = None,
) -> None:
    """Run the notebooks in order, into a directory of notebooks, HTML, figures, results and provenance."""
    from opengf_lib.study.runner import run_study

    run_study(profile, only or [], _parse_pairs(overrides, "-p NAME VALUE"), out, dry_run=dry_run, scheduler=scheduler)


@app.command(cls=_PairedOverrides)
def export(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The directory for the LAZ files.")],
    profile: Profile = "laptop",
    overrides: Overrides = None,
) -> None:
    """Write the benchmark's scored clouds as unlabelled LAZ, for another program to classify."""
    from opengf_lib.study.export import export_benchmark

    export_benchmark(profile, _parse_pairs(overrides, "-p NAME VALUE"), output)


@app.command(cls=_PairedOverrides)
def sweep(
    notebook: Annotated[str, typer.Argument(help="The number or name of a study notebook, or the path of any other.")],
    axes: Annotated[
        list[str],
        typer.Option("-g", metavar="NAME=A,B", help="Sweep a parameter; lists as in [5,10],[20]. Repeatable."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory. A sweep in it is resumed.")],
    overrides: Overrides = None,
    profile: Profile = "laptop",
    scheduler: Scheduler = None,
) -> None:
    """Run a notebook once per combination of values, and concatenate its tables in DIR/results."""
    from opengf_lib.study.sweep import run_sweep

    texts = _parse_pairs(axes, "-g NAME=A,B")
    if len(texts) < len(axes):
        raise InputError("A parameter is repeated in -g. Give all its values at once, as in -g seed=0,1.")
    separator = re.compile(r"\s*,\s*(?![^\[]*\])")  # a comma outside square brackets
    grid = {name: separator.split(text) for name, text in texts.items()}
    run_sweep(notebook, grid, out, _parse_pairs(overrides, "-p NAME VALUE"), profile=profile, scheduler=scheduler)


def _parse_pairs(pairs: list[str] | None, usage: str) -> dict[str, str]:
    values = {}
    for pair in pairs or []:
        name, separator, text = pair.partition("=")
        if not separator:
            raise InputError(f"Write {usage}: '{pair}' has no value.")
        values[name.strip()] = text
    return values


def main() -> None:
    """Run the command line, and report an input error as one message with exit status 1."""
    # Garbage collection of the imported libraries' objects, on import and at exit, takes a quarter of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    log = logging.getLogger("opengf_lib")
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO)
    for name in ("SIGTERM", "SIGHUP"):
        signal_number = getattr(signal, name, None)  # Windows has no SIGHUP
        if signal_number and signal.getsignal(signal_number) == signal.SIG_DFL:  # nohup ignores SIGHUP
            # SystemExit unwinds the stack, which removes the scratch directory.
            signal.signal(signal_number, lambda received, _: sys.exit(128 + received))
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: out of memory. Give fewer files at a time, or use larger cells.")
