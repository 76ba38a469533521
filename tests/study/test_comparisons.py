"""Changes in score between conditions, and their tables."""

import numpy as np
import pandas as pd
import pytest

from opengf_lib import compute_score_changes, format_intervals

ERROR_COUNTS = 10 * np.arange(16)


def build_blocks(error_counts_by_method):
    sums = {"site": "A", "block": np.arange(16), "points": 1000, "clear_points": 1000, "pixels": 100}
    return pd.concat(
        pd.DataFrame(sums | {"method": method, "errors": counts, "clear_errors": counts, "squared_error": 100.0})
        for method, counts in error_counts_by_method.items()
    )


def test_compute_score_changes_matches_methods_by_name_and_pairs_the_blocks():
    before = build_blocks({"first": ERROR_COUNTS, "second": 2 * ERROR_COUNTS})
    after = build_blocks({"second": 2 * ERROR_COUNTS + 50, "first": ERROR_COUNTS + 20})
    paired = compute_score_changes(before, after, 200).set_index(["score", "method"])
    assert paired.loc["oa", "first"].tolist() == pytest.approx([-2, -2, -2])
    assert paired.loc["clear_error", "second"].tolist() == pytest.approx([5, 5, 5])

    unpaired = compute_score_changes(before, after, 200, paired=False).set_index(["score", "method"])
    difference, low, high = unpaired.loc["clear_error", "first"]
    assert difference == pytest.approx(2)
    assert low < 0 < 4 < high


def test_format_intervals_keeps_the_row_order_and_signs_differences():
    table = pd.DataFrame({"method": ["b", "a"], "score": "oa", "value": [1.5, np.nan], "low": -1.0, "high": 2.0})
    assert list(format_intervals(table)["OA (%)"].items()) == [("b", "1.50 (-1.00 to 2.00)"), ("a", "–")]
    assert format_intervals(table.rename(columns={"value": "difference"})).iloc[0, 0] == "+1.50 (-1.00 to +2.00)"
