"""The site's source files. They have the project's layout, so its relative links resolve unchanged."""

import html
import json
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
from markdown_it import MarkdownIt
from nbformat.v4 import new_markdown_cell

from opengf_lib.paths import PACKAGE, PROJECT
from opengf_lib.study.parameters import NOTEBOOKS

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
WIDGET_NOTE = "The interactive 3D view needs a running kernel, so this page has only the static figures."
REFERENCE_PAGES = ("docs/api", "docs/api_reference", "docs/glossary", "docs/references", "CHANGELOG")
LANGUAGES = {".py": "python", ".pyi": "python", ".yaml": "yaml", ".yml": "yaml", ".toml": "toml"}


def build_pages(run_directory: Path) -> dict[str, bytes]:
    """Return the content of each source file by relative path, with the executed notebooks of `run_directory`."""
    paths = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/*.md"))]
    texts = {path.relative_to(PROJECT).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    files = {"docs/api_reference.rst": Path(__file__).with_name("api_reference.rst").read_bytes()}
    published_paths = sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))
    executed_names = [path.name for path in published_paths if (run_directory / "notebooks" / path.name).exists()]
    notebook_entries = []
    for path in published_paths:
        notebook = nbformat.read(run_directory / "notebooks" / path.name if path.name in executed_names else path, 4)
        name = f"notebooks/{path.name}"
        texts[name] = "\n\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
        title = "".join(re.findall(r"^# (.*)", texts[name], re.MULTILINE)[:1])
        notebook_entries.append(f"{path.name[:2]} {title} <notebooks/{path.stem}>")
        _replace_widgets(notebook)
        _embed_images(notebook)
        if executed_names and path.name not in executed_names:
            has_outputs = any(cell.get("outputs") for cell in notebook.cells)
            origin = "Its outputs are those of the published reference run." if has_outputs else "It has no outputs."
            note = _format_note(f"This notebook is not part of this run. {origin}")
            notebook.cells[0].source = _insert_after_title(notebook.cells[0].source, note)
        files[name] = json.dumps(notebook).encode()
    for name, text in texts.items():
        for target, is_image in _list_links(name, text):
            path = (PACKAGE.parent if target.startswith(PACKAGE.name) else PROJECT) / target
            if is_image and path.is_file():
                files[target] = path.read_bytes()
            elif not is_image and not target.endswith((".md", ".ipynb")):
                files[f"{target}.md"] = _format_source_page(target, path).encode()
    if executed_names:
        texts["README.md"] = _insert_after_title(texts["README.md"], _describe_run(run_directory, executed_names))
    texts["README.md"] += _format_navigation(notebook_entries, texts)
    return {name: text.encode() for name, text in texts.items()} | files


def _replace_widgets(notebook: nbformat.NotebookNode) -> None:
    """Remove the widgets, which load scripts from a CDN, and add a note after each cell that creates a 3D view."""
    notebook.metadata.pop("widgets", None)
    for index, cell in reversed(list(enumerate(notebook.cells))):
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if WIDGET_MIME_TYPE not in output.get("data", {})]
            if "create_3d_widget(" in cell.source:
                notebook.cells.insert(index + 1, new_markdown_cell(_format_note(WIDGET_NOTE), id=f"note-{index}"))


def _embed_images(notebook: nbformat.NotebookNode) -> None:
    """Convert each image output to HTML, because myst-nb ignores the alt text in an output's metadata."""
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        for mime_type in output.get("data", {}).keys() & {"image/png", "image/jpeg"}:
            alt = html.escape(output.metadata.get(mime_type, {}).get("alt", "Figure"))
            output.data = {
                "text/html": f'<img alt="{alt}" src="data:{mime_type};base64,{output.data[mime_type].strip()}">'
            }


def _list_links(name: str, text: str) -> Iterator[tuple[str, bool]]:
    """Yield the project-relative path of each local link in the Markdown `text`, and whether it is an image."""
    for block in MarkdownIt().enable("table").parse(text):
        for token in block.children or []:
            url = urlsplit(str(token.attrGet("href") or token.attrGet("src") or ""))
            target = posixpath.normpath(posixpath.join(posixpath.dirname(name), unquote(url.path)))
            if url.path and not url.scheme and not target.startswith(("/", ".")):
                yield target, token.type == "image"


def _format_source_page(name: str, path: Path) -> str:
    """Return a page that shows a text file or lists a directory."""
    if path.is_dir():
        text = "\n".join(sorted(child.name for child in path.iterdir() if child.name != "__pycache__"))
    elif path.is_file():
        text = path.read_text(encoding="utf-8", errors="replace")
    else:
        text = "The installed package does not include this file. It is in the project's repository."
    fence = "```" + max(re.findall(r"`+", text), key=len, default="")
    return f"---\norphan: true\n---\n# `{name}`\n\n{fence}{LANGUAGES.get(path.suffix, 'text')}\n{text}\n{fence}\n"


def _describe_run(run_directory: Path, notebook_names: list[str]) -> str:
    """Return a note that links the executed notebooks, grouped by their profile and corpus."""
    groups: dict[str, list[str]] = {}
    for name in notebook_names:
        record_path = run_directory / "provenance" / f"{name[:2]}.json"
        origin = "did not finish"
        if record_path.exists():
            record = json.loads(record_path.read_bytes())
            origin = re.sub(r"[^\w\s,]", r"\\\g<0>", f"{record['profile']} profile, {record['corpus']} corpus")
        groups.setdefault(origin, []).append(f"[{name[:2]}](notebooks/{name})")
    listing = "; ".join(f"{', '.join(links)} ({origin})" for origin, links in groups.items())
    return _format_note(f"Notebooks of this run: {listing}. All other pages describe the published reference run.")


def _format_navigation(notebook_entries: list[str], texts: dict[str, str]) -> str:
    """Return the sidebar's tables of contents. The manual's pages have the order of README.md's last links to them."""
    names = [name for name in texts if name.startswith("docs/")]
    names.sort(key=lambda name: texts["README.md"].rfind(f"({name})") % len(texts["README.md"]))
    manual = [name for name in names if name.removesuffix(".md") not in REFERENCE_PAGES]
    sections = {"Notebooks": notebook_entries, "Manual": manual, "Reference": list(REFERENCE_PAGES)}
    return "".join(
        f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{'\n'.join(entries)}\n```\n"
        for caption, entries in sections.items()
    )


def _format_note(text: str) -> str:
    return f"```{{note}}\n{text}\n```"


def _insert_after_title(markdown: str, block: str) -> str:
    title, _, body = markdown.partition("\n")
    return f"{title}\n\n{block}\n\n{body}"
