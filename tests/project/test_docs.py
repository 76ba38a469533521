"""The manual's examples, commands and links."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from clouds import MAP_OFFSET, write_test_las
from typer.testing import CliRunner

from opengf_lib.cli import app
from opengf_lib.paths import PROJECT
from opengf_lib.study.parameters import read_declared_parameters

PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted((PROJECT / "docs").glob("*.md"))]


def list_code_blocks(language, pages=PAGES):
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


SHELL_TEXT = "".join(list_code_blocks("sh"))
OFFLINE_BLOCKS = [block for block in list_code_blocks("sh") if not re.search("make |pip |OPENGF_", block)]


@pytest.fixture
def input_files(tmp_path, monkeypatch, house):
    """The files that the manual names, in the working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiles").mkdir()
    for name, east_offset in {"tile.laz": 0, "reference.laz": 0, "tiles/a.laz": 0, "tiles/b.laz": 100}.items():
        xyz = house.xyz + MAP_OFFSET + [east_offset, 0, 0]
        write_test_las(tmp_path / name, xyz, "EPSG:32632", classification=house.labels)
    (tmp_path / "notebooks").symlink_to(PROJECT / "notebooks")


@pytest.mark.parametrize("pages", [PAGES, [PROJECT / "tests/data/examples_0.7.0.txt"]], ids=["current", "0.7.0"])
def test_python_examples_run(pages, input_files, tmp_path, restore_registry):
    examples = list_code_blocks("python", pages)
    assert len(examples) >= 3
    for example in examples:
        exec(example, {})
    assert len(list((tmp_path / "mine").rglob("*.laz"))) == 2


def test_study_commands_pass_a_dry_run(no_mirror):
    lines = re.findall(r"opengf (study.*?)(?: --scheduler .*| +#.*)?$", SHELL_TEXT, re.MULTILINE)
    assert len(lines) > 6
    for line in lines:
        if "paper" not in line:  # tests/study/test_runner.py has its datasets
            result = CliRunner().invoke(app, [*shlex.split(line), "--dry-run"])
            assert result.exit_code == 0, (line, result.exception)


def test_papermill_commands_pass_only_declared_parameters():
    """papermill warns about any other parameter."""
    commands = [shlex.split(line) for line in re.findall(r"^papermill (.*)", SHELL_TEXT, re.MULTILINE)]
    assert commands
    for notebook, _, *options in commands:
        assert set(options[::3]) == {"-p"}
        assert set(options[1::3]) <= read_declared_parameters(PROJECT / notebook).keys()


@pytest.mark.slow
@pytest.mark.parametrize("block", OFFLINE_BLOCKS)
def test_shell_examples_run(block, input_files, mirror):
    """Run each block that neither installs nor downloads, on a free port and with the smoke profile's sizes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    block = block.replace("8786", str(port)).replace("dask scheduler", f"dask scheduler --no-dashboard --port {port}")
    block = re.sub(r"-p (steps|budget) \d+", r"-p \1 8", block)
    block = re.sub(r"(opengf (?:study|sweep) .*)", r"\1 --profile smoke", block)
    block = re.sub(r"(papermill \S+ \S+)", r"\1 -f notebooks/profiles/smoke.yaml", block.replace(".venv/bin/", ""))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with subprocess.Popen(
        ["bash", "-exc", block + "jobs -p | xargs -r kill"], env=environment, start_new_session=True
    ) as shell:
        if shell.wait():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
    assert shell.returncode == 0


def test_links_resolve_to_a_file_and_a_heading():
    texts = {page: page.read_text(encoding="utf-8") for page in PAGES}
    for path in (PROJECT / "notebooks").glob("*.ipynb"):
        texts[path] = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    links = [
        (page, *link) for page, text in texts.items() for link in re.findall(r"\]\((?!http)([^)#]*)#?(.*?)\)", text)
    ]
    assert len(links) > 100
    for page, name, anchor in links:
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), (page.name, name)
        if anchor:
            headings = re.findall(r"^#+ (.*)", texts[target], re.MULTILINE)
            anchors = [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
            assert anchor in anchors, (page.name, anchor)
