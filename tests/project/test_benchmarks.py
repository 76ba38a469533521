"""The benchmark's tables, and their sections in the manual."""

import bench
import numpy as np
import pandas as pd
from report import format_table, replace_section


def test_format_table_rounds_by_magnitude():
    table = pd.DataFrame({"name": ["a", "b"], "points": [14_000_000, 7], "seconds": [1234.6, np.nan], "ratio": 0.256})
    assert format_table(table).splitlines() == [
        "| name | points | seconds | ratio |",
        "| --- | --- | --- | --- |",
        "| a | 14,000,000 | 1,235 | 0.26 |",
        "| b | 7 |  | 0.26 |",
    ]


def test_replace_section_changes_only_the_named_section(tmp_path):
    page = tmp_path / "page.md"
    template = "<!-- begin a -->\n{}<!-- end a -->\ntext\n<!-- begin b -->\nold\n<!-- end b -->\n"
    page.write_text(template.format(""))
    for name, content in [("a", "first"), ("a", r"second \1"), ("absent", "third")]:
        replace_section(page, name, content)
    assert page.read_text() == template.format("\nsecond \\1\n\n")


def test_performance_page_has_a_section_for_each_default_part():
    text = bench.PAGE.read_text(encoding="utf-8")
    for name in [*bench.DEFAULT_PARTS, "memory"]:
        assert text.index(f"<!-- begin {name} -->\n") < text.index(f"<!-- end {name} -->")
