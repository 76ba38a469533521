"""Put the notebooks into the wheel without their outputs, which are most of their size, and the manual's figures."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NotebooksWithoutOutputs(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.temporary_directory = tempfile.TemporaryDirectory()
        for source in Path(self.root, "notebooks").glob("[0-9][0-9]_*.ipynb"):
            notebook = json.loads(source.read_bytes())
            for cell in notebook["cells"]:
                if cell["cell_type"] == "code":
                    cell.update(outputs=[], execution_count=None)
            copy = Path(self.temporary_directory.name, source.name)
            copy.write_text(json.dumps(notebook, indent=1))
            build_data["force_include"][str(copy)] = f"opengf_lib/bundled/notebooks/{source.name}"
        for page in [Path(self.root, "README.md"), *Path(self.root).glob("docs/*.md")]:
            for name in re.findall(r"figures/\w+\.png", page.read_text(encoding="utf-8")):
                if Path(self.root, name).exists():
                    build_data["force_include"][str(Path(self.root, name))] = f"opengf_lib/bundled/{name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.temporary_directory.cleanup()
