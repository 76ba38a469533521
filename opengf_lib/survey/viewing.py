"""`opengf view`: a survey in a 3D window or an image."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opengf_lib.cloud import GROUND, NON_GROUND, OUTLIER, PointCloud
from opengf_lib.errors import InputError
from opengf_lib.survey.classes import NOISE, TERRAIN
from opengf_lib.survey.files import list_input_files, open_survey
from opengf_lib.survey.outputs import Output

MAX_VIEW_POINTS = 3_000_000  # a larger survey is subsampled randomly
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")


def view_files(
    inputs: Sequence[Path | str],
    output: Path | str | None = None,
    *,
    units: str | None = None,
    z_units: str | None = None,
    overwrite: bool = False,
) -> None:
    """Show a survey coloured by class in an Open3D window, or save it as the PNG or JPEG file `output`.

    Raises InputError if a file is damaged, or if there is neither an `output` nor a display.

    Parameters
    ----------
    inputs, units, z_units, overwrite
        As in `classify_files`.
    output : Path or str, optional
    """
    from opengf_lib import plots

    if output is not None:
        if Path(output).suffix.lower() not in IMAGE_SUFFIXES:
            raise InputError(f"The image {output} must end in .png or .jpg.")
        Output(Path(output), inputs).require_replaceable(overwrite)
    elif sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        raise InputError("There is no display to open a window on. Save an image with -o view.png.")
    sources = list_input_files(inputs)
    survey = open_survey(sources, units, z_units, sys.maxsize)
    point_count = sum(file.point_count for file in survey.files)
    xyz, roles, withheld_mask = survey.read_points(MAX_VIEW_POINTS / max(point_count, 1))
    if withheld_mask.all():
        raise InputError(f"{sources[0]} has no points to show.")
    labels = np.select([roles == NOISE, roles == TERRAIN], [OUTLIER, GROUND], NON_GROUND)
    name = f"{sources[0].name} and others" if len(sources) > 1 else sources[0].name
    cloud = PointCloud(xyz[~withheld_mask], labels[~withheld_mask], name=name)
    if output is None:
        plots.show_open3d_view(cloud, MAX_VIEW_POINTS)
        return
    figure = plots.plot_3d_view(cloud, title=name.replace("$", r"\$"))  # a $ would start mathtext
    with Output(Path(output), inputs).write_atomically() as temporary_path:
        figure.savefig(temporary_path, format=Path(output).suffix[1:].lower(), bbox_inches="tight")
