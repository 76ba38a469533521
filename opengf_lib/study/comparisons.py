"""Changes in score between two conditions, and tables of confidence intervals."""

import pandas as pd

from opengf_lib.intervals import bootstrap_scores, compute_percentile_interval, summarise_scores
from opengf_lib.metrics import SCORE_LABELS


def compute_score_changes(
    before: pd.DataFrame, after: pd.DataFrame, draws: int = 2000, seed: int = 0, paired: bool = True
) -> pd.DataFrame:
    """Return each method's scores in `after` minus those in `before`, with 95% confidence intervals.

    Parameters
    ----------
    before, after : DataFrame
        Rows of `Evaluator.score_blocks`, for the same methods.
    draws, seed : int
        As in `bootstrap_scores`.
    paired : bool
        True if both tables cover the same area, whose blocks are then sampled alike. If False, `after` is resampled
        independently, by site as well as by block.

    Returns
    -------
    DataFrame
        The columns `method`, `score`, `difference`, `low` and `high`.
    """
    old, new = (summarise_scores(blocks, 1).set_index(["score", "method"])["value"] for blocks in (before, after))
    resamples = bootstrap_scores(after, draws, seed if paired else seed + 1, resample_sites=not paired)
    changes = resamples - bootstrap_scores(before, draws, seed)[resamples.columns]
    low, high = compute_percentile_interval(changes.to_numpy())
    table = pd.DataFrame({"difference": new - old[new.index], "low": low, "high": high}).reset_index()
    return table[["method", "score", "difference", "low", "high"]]


def format_intervals(table: pd.DataFrame, index: str | list[str] = "method", columns: str = "score") -> pd.DataFrame:
    """Pivot estimates and their intervals into a table of text, such as "1.50 (1.20 to 1.90)".

    Parameters
    ----------
    table : DataFrame
        With `low`, `high`, and either `value` or `difference`, which is shown with its sign.
    index : str or list of str
        The columns that label the rows, in order of appearance.
    columns : str
        The column that labels the columns.
    """
    column, style = ("value", ".2f") if "value" in table else ("difference", "+.2f")
    texts = [
        "–" if pd.isna(estimate) else f"{estimate:{style}} ({low:{style}} to {high:{style}})"
        for estimate, low, high in table[[column, "low", "high"]].to_numpy()
    ]
    pivoted = table.assign(text=texts).pivot_table("text", index, columns, "first", fill_value="–", sort=False)
    return pivoted.rename(columns=SCORE_LABELS)
