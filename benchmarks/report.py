"""Markdown tables of benchmark results, written into a page between marker comments."""

import re
from pathlib import Path

import pandas as pd


def format_value(value: object) -> str:
    """Format a table cell: two decimals below 100, and whole numbers with thousands separators from there."""
    if isinstance(value, float) and abs(value) < 100:
        return f"{value:.2f}"
    if isinstance(value, int | float):
        return "" if pd.isna(value) else f"{value:,.0f}"
    return str(value)


def format_table(table: pd.DataFrame) -> str:
    """Return `table` as Markdown, without its index."""
    rows = [table.columns, ["---"] * len(table.columns), *table.itertuples(index=False)]
    return "\n".join(f"| {' | '.join(map(format_value, row))} |" for row in rows)


def replace_section(page: Path, name: str, content: str) -> None:
    """Replace the text between the comments `begin NAME` and `end NAME`. A page without them is left unchanged."""
    pattern = re.compile(rf"(<!-- begin {name} -->\n).*?(<!-- end {name} -->)", re.DOTALL)
    text = pattern.sub(lambda match: f"{match[1]}\n{content}\n\n{match[2]}", page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
