"""The static site: the notebooks, the manual and the API reference, built by Sphinx."""

import shutil
import subprocess
import sys
from pathlib import Path

from opengf_lib.errors import InputError
from opengf_lib.paths import handle_write_errors, write_if_changed
from opengf_lib.study.site.pages import build_pages


def build_site(directory: Path) -> str:
    """Build the site in `directory`/html, and return Sphinx's warnings. Raise InputError if the build fails.

    The notebooks in `directory`/notebooks replace the published ones. `directory`/.sphinx holds the build state, so
    a later build processes only the pages that changed.
    """
    build_directory = directory.resolve() / ".sphinx"
    source_directory = build_directory / "source"
    pages = build_pages(directory)
    with handle_write_errors(build_directory):
        for path in source_directory.rglob("*"):
            if path.is_file() and path.relative_to(source_directory).as_posix() not in pages:
                path.unlink()
        for name, content in pages.items():
            write_if_changed(source_directory / name, content)
    # A subprocess, because Sphinx patches docutils and logging, and autodoc imports the whole library.
    command = [sys.executable, "-P", "-m", "sphinx", "--quiet", "--no-color", "--conf-dir", str(Path(__file__).parent)]
    command += ["--doctree-dir", "doctrees", "source", "html"]
    result = subprocess.run(command, cwd=build_directory, capture_output=True, text=True, check=False)
    log_path = build_directory / "build.log"
    write_if_changed(log_path, result.stderr.encode())
    if result.returncode:
        raise InputError(f"Sphinx exited with status {result.returncode}; its output is in {log_path}.")
    with handle_write_errors(directory / "html"):
        shutil.copytree(build_directory / "html", directory / "html", dirs_exist_ok=True)
        shutil.copy(directory / "html" / "README.html", directory / "html" / "index.html")
    return result.stderr
