"""Overwrite protection, and removal of scratch directories after a signal."""

import os
import shutil
import signal
import subprocess
import sys

import nbformat
import numpy as np
import pytest
from clouds import make_house, write_test_las
from typer.testing import CliRunner

from opengf_lib.cli import app
from opengf_lib.errors import InputError
from opengf_lib.paths import PROJECT
from opengf_lib.survey import classify_files, view_files, write_terrain
from opengf_lib.survey.outputs import create_scratch

COMMANDS = {
    "out.laz": lambda source, output, **options: classify_files([source], output, "smrf", **options),
    "out.tif": lambda source, output, **options: write_terrain([source], output, **options),
    "out.ply": lambda source, output, **options: write_terrain([source], output, **options),
}


def save_tile(path, seed=0):
    path.parent.mkdir(exist_ok=True)
    cloud = make_house(30, 1, roof=6, seed=seed)
    return write_test_las(path, cloud.xyz, classification=cloud.labels)


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("change", ["foreign file", "edit", "other input", "no record"])
def test_commands_replace_only_unedited_output_of_same_input(tmp_path, cache, name, change):
    run_command, source, output = COMMANDS[name], save_tile(tmp_path / "in.laz"), tmp_path / "out" / name
    run_command(source, output)
    first = output.read_bytes()
    run_command(save_tile(source, seed=1), output)
    assert output.read_bytes() != first
    if change == "foreign file":
        (output := output.with_stem("theirs")).write_bytes(first)
    elif change == "edit":  # of the same size and date
        status = output.stat()
        output.write_bytes(output.read_bytes()[::-1])
        os.utime(output, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "other input":
        source = tmp_path / "other.laz"
    else:
        shutil.rmtree(cache)
    before = {path: path.read_bytes() for path in output.parent.iterdir()}
    with pytest.raises(InputError, match=f"{output.name} exists.*--overwrite"):
        run_command(save_tile(source), output)
    assert {path: path.read_bytes() for path in output.parent.iterdir()} == before
    run_command(source, output, overwrite=True)
    assert output.read_bytes() == first


def test_classify_command_writes_nothing_if_one_output_is_protected(tmp_path):
    for name in ("2023/a.las", "2023/tile.las", "2024/tile.las"):
        raw = save_tile(tmp_path / name)
    before, command = raw.read_bytes(), ["classify", str(tmp_path / "2023"), "-o", str(raw.parent), "--method", "smrf"]
    assert "--overwrite" in str(CliRunner().invoke(app, command).exception)
    assert (list(raw.parent.iterdir()), raw.read_bytes()) == ([raw], before)
    assert CliRunner().invoke(app, [*command, "--overwrite"]).exit_code == 0
    assert len(list(raw.parent.iterdir())) == 2


def test_view_files_does_not_replace_foreign_image(tmp_path):
    (photograph := tmp_path / "site.jpg").write_bytes(b"photograph")
    with pytest.raises(InputError, match="--overwrite"):
        view_files([save_tile(tmp_path / "in.laz")], photograph)
    assert photograph.read_bytes() == b"photograph"


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_scratch_directory_is_removed_on_signal_or_next_run(tmp_path, signal_number):
    program = f"""
import pathlib, signal, time
from opengf_lib import cli
from opengf_lib.survey.outputs import create_scratch
def wait_in_scratch():
    with create_scratch(pathlib.Path({str(tmp_path / "out" / "other.laz")!r})) as scratch:
        path = scratch / "points"
        path.touch()
        print(path, flush=True)
        time.sleep(60)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
cli.app = wait_in_scratch
cli.main()
"""
    source, output = save_tile(tmp_path / "in.laz"), tmp_path / "out" / "dtm.tif"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as process:
        points = tmp_path / process.stdout.readline().strip()
        write_terrain([source], output)
        assert points.is_file()  # its run is alive
        process.send_signal(signal_number)
        assert process.wait(30) != 0
    if signal_number == signal.SIGKILL:
        assert points.is_file()
        write_terrain([source], output)
    assert list(output.parent.iterdir()) == [output]


def test_remove_stale_scratch_skips_directory_in_use(tmp_path):
    with create_scratch(output := tmp_path / "out" / "out.laz") as scratch:
        np.save(scratch / "points.npy", [1])
        classify_files([save_tile(tmp_path / "in.laz")], output, "smrf")
        assert (scratch / "points.npy").exists()
    assert list(output.parent.iterdir()) == [output]


def run_notebook_cells(*keywords, **parameters):
    """Execute notebook 11's parameters and imports, and the cells that contain a keyword. Return the namespace."""
    cells = nbformat.read(PROJECT / "notebooks" / "11_your_own_data.ipynb", 4).cells
    first, *sources = (cell.source for cell in cells if cell.cell_type == "code")
    exec(first, namespace := {})
    namespace |= parameters
    for source in sources:
        if source.startswith("import ") or any(keyword in source for keyword in keywords):
            exec(source, namespace)
    return namespace


def test_notebook_11_uses_one_output_directory_per_survey(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(PROJECT / "notebooks")
    runs = [run_notebook_cells("start_run(", survey=f"{year}/tiles", out=str(tmp_path)) for year in (2023, 2024)]
    assert runs[0]["source"] == PROJECT / "2023" / "tiles"
    assert runs[0]["output_directory"] != runs[1]["output_directory"]
    assert str(tmp_path.resolve() / "survey" / "tiles-") in capsys.readouterr().out


@pytest.mark.parametrize("step", [1, 3])
def test_notebook_11_detects_thinned_labels(tmp_path, capsys, step):
    house = make_house(60, 1, roof=26)
    labels = np.where(np.arange(len(house)) % step == 0, house.labels, 1)
    path = write_test_las(tmp_path / "in.las", house.xyz, classification=labels)
    assert run_notebook_cells("start_run(", "patch = ", survey=str(path), out=str(tmp_path))["has_labels"] == (
        step == 1
    )
    assert ("labels are thinned" in capsys.readouterr().out) == (step == 3)
