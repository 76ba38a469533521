"""Sphinx's configuration. The site must work from a file:// URL, with no network."""

import inspect
import re
from annotationlib import Format, get_annotations
from typing import Any
from xml.etree.ElementTree import tostring

from opengf_lib import __version__

project = html_title = "The OpenGF study"
release = __version__
author = ""
root_doc = "README"
smartquotes = False  # they would change the quotes and dashes in a user's labels and paths
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

nb_execution_mode = "off"
nb_merge_streams = True
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
myst_dmath_double_inline = True

default_role = "literal"
add_module_names = False
autodoc_inherit_docstrings = False
autodoc_use_type_comments = False
napoleon_use_ivar = True
napoleon_use_param = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "sphinx_book_theme"
html_theme_options = {
    "footer_content_items": [],
    "navbar_persistent": [],  # the sidebar has the search button
    "use_download_button": False,
    "use_fullscreen_button": False,
}
html_context = {"default_mode": "light"}
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = False
html_use_index = html_domain_indices = False
html_show_search_summary = False  # summaries are fetched, which browsers block on a file:// URL
html_math_renderer = "mathml"

# Equivalent forms of LaTeX that latex2mathml does not convert, or converts to attributes that Chromium ignores.
LATEX_REPLACEMENTS = {
    r"\{aligned\}": "{align*}",
    r"\\arg(?![a-zA-Z])": r"\\operatorname{arg}",
    r"(\\math(?:bb|bf|cal)) +(\w)": r"\1{\2}",
}


def render_math(translator: Any, node: Any) -> None:
    """Write a math node as MathML, which browsers render without a script."""
    from docutils import nodes
    from latex2mathml.converter import convert_to_element

    is_block = isinstance(node, nodes.math_block)
    latex = node.astext()
    for pattern, replacement in LATEX_REPLACEMENTS.items():
        latex = re.sub(pattern, replacement, latex)
    element = convert_to_element(latex, display="block" if is_block else "inline")
    mathml = tostring(element, encoding="unicode").replace("&amp;#", "&#")  # its text holds character references
    translator.body.append(f'<div class="math">{mathml}</div>' if is_block else f'<span class="math">{mathml}</span>')
    raise nodes.SkipNode


def stringify_annotations(app: Any, value: Any, is_bound: bool) -> None:
    """Replace a function's annotations with their text: autodoc cannot evaluate names under TYPE_CHECKING."""
    if inspect.isfunction(value):
        value.__annotations__ = get_annotations(value, format=Format.STRING)


def setup(app: Any) -> None:
    app.add_html_math_renderer("mathml", (render_math, None), (render_math, None))
    app.connect("autodoc-before-process-signature", stringify_annotations, priority=0)
