"""The block bootstrap, paired contrasts, power analysis and analysis of variance."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from opengf_lib.errors import InputError
from opengf_lib.intervals import (
    adjust_p_values,
    bootstrap_scores,
    compare_scores,
    compute_contrasts,
    compute_required_seeds,
    decompose_variance,
    summarise_scores,
)
from opengf_lib.metrics import Reference


def make_lattice(side):
    x, y = np.mgrid[:side, :side].reshape(2, -1)
    return np.column_stack([x, y, np.zeros(len(x))]).astype(float)


def make_runs(*scores_by_level):
    """Return runs whose `size` is the index of the argument, and whose `seed` is the index within it."""
    rows = [(size, seed, oa) for size, scores in enumerate(scores_by_level) for seed, oa in enumerate(scores)]
    return pd.DataFrame(rows, columns=["size", "seed", "oa"])


def make_blocks(xyz, error_masks, site="a"):
    """Return the block sums of methods 0, 1, ... on a cloud that is all ground."""
    reference = Reference(xyz, np.ones(len(xyz), bool))
    tables = [pd.DataFrame(reference.sum_blocks(~mask, 10)).rename_axis("block").reset_index() for mask in error_masks]
    return pd.concat(table.assign(method=index, site=site) for index, table in enumerate(tables))


def test_summarise_scores_equals_the_mean_of_the_sites_scores():
    rng, tables, expected = np.random.default_rng(0), [], []
    for site, side in {"a": 30, "b": 90}.items():
        xyz = rng.uniform(0, [side, side, 1], (3000, 3))
        reference, predicted = Reference(xyz, xyz[:, 2] < 0.3), xyz[:, 2] < rng.uniform(0.5, 0.9)
        table = pd.DataFrame(reference.sum_blocks(predicted, 10)).rename_axis("block").reset_index()
        assert len(table) == {30: 16, 90: 81}[side]
        tables.append(table.assign(method="m", site=site))
        expected.append(reference.scores(predicted))
    summary = summarise_scores(pd.concat(tables), 200).set_index("score")
    np.testing.assert_allclose(summary["value"], pd.DataFrame(expected).mean()[summary.index])
    assert summary.eval("low < value < high").all()


def test_summarise_scores_covers_other_sites_only_with_resample_sites():
    xyz = make_lattice(40)
    blocks = pd.concat(make_blocks(xyz, [xyz[:, 0] % period == 1], str(period)) for period in (2, 10))
    bounds = [summarise_scores(blocks, resample_sites=flag).loc[0, ["low", "high"]] for flag in (False, True)]
    np.testing.assert_allclose(np.array(bounds, float), [[70, 70], [50, 90]])


def test_bootstrap_scores_rejects_a_method_that_lacks_a_block():
    xyz = make_lattice(40)
    with pytest.raises(InputError, match="each block of the site a"):
        bootstrap_scores(make_blocks(xyz, [xyz[:, 0] < 5] * 2).iloc[:-1])


def test_bootstrap_scores_has_the_binomial_variance_of_independent_units():
    xyz, rng = make_lattice(200), np.random.default_rng(0)
    clustered = xyz[:, 0] < 60  # every point in 120 of 400 blocks
    scattered = rng.permutation(clustered)
    resamples = bootstrap_scores(make_blocks(xyz, [clustered, scattered]), 4000)["clear_error"].to_numpy()
    np.testing.assert_allclose(resamples.mean(axis=0), 30, atol=0.15)
    np.testing.assert_allclose(resamples.std(axis=0), 100 * np.sqrt(0.3 * 0.7 / np.array([400, 40_000])), rtol=0.1)


def test_compare_scores_pairs_the_methods():
    xyz = make_lattice(100)
    first = xyz[:, 0] < 30
    second = first | (xyz[:, :2] % 10 == 0).all(axis=1)  # one more error in each remaining block
    blocks = make_blocks(xyz, [first, second])
    summary = summarise_scores(blocks).query("score == 'clear_error'").set_index("method")
    assert summary["high"][0] > summary["low"][1]  # the unpaired intervals overlap
    pair = compare_scores(blocks).query("score == 'clear_error' and method == 1").iloc[0]
    assert 0.5 < pair["low"] < pair["difference"] == pytest.approx(0.7)


def test_compute_contrasts_matches_a_worked_example():
    """The differences 1, 2, 3 have t = 2 sqrt(3). With 2 degrees of freedom, p = 1 - t / sqrt(t^2 + 2)."""
    row = compute_contrasts(make_runs([10, 20, 30], [11, 22, 33]), "size").iloc[0]
    assert (row.baseline, row.value, row.seeds, row.difference, row.sd) == (0, 1, 3, 2, 1)
    assert row.high - 2 == pytest.approx(4.303 / math.sqrt(3), abs=1e-3)
    assert row.p_value == pytest.approx(1 - math.sqrt(12 / 14))


def test_compute_contrasts_matches_scipy_in_any_row_order():
    first, second = np.array([90.1, 91.4, 90.8, 89.9]), np.array([90.0, 90.9, 90.7, 89.2])
    row = compute_contrasts(make_runs(first, second).iloc[[2, 7, 4, 0, 5, 3, 1, 6]], "size").iloc[0]
    expected = stats.ttest_rel(second, first)
    assert (row.low, row.high, row.p_value) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    lower = stats.ttest_1samp(second - first, -1, alternative="greater")
    upper = stats.ttest_1samp(second - first, 1, alternative="less")
    assert row.p_equivalence == pytest.approx(max(lower.pvalue, upper.pvalue))


def test_compute_contrasts_has_95_percent_coverage_with_correlated_seeds():
    rng = np.random.default_rng(0)
    size, other, seed = np.indices((2, 3, 3)).reshape(3, -1)
    scores = {
        str(index): 2 * size + 5 * other + rng.normal(0, 4, 3)[seed] + rng.normal(0, 1, 18) for index in range(300)
    }
    table = compute_contrasts(pd.DataFrame({"size": size, "seed": seed} | scores), "size", list(scores))
    assert 0.92 < np.mean((table["low"] < 2) & (table["high"] > 2)) < 0.98


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([20, 21.5, 22], "higher"),
        ([0, 0.5, 1], "lower"),
        ([5.5, 6, 8], "inconclusive"),
        ([5.1, 5.9, 7], "equivalent"),
        ([5.2, 6.21, 7.2], "equivalent"),  # significant too, but within the margin
        ([5, 6, 7], "equivalent"),  # an SD of 0
        ([20], "inconclusive"),  # one seed
    ],
)
def test_compute_contrasts_assigns_the_verdict(scores, expected):
    assert compute_contrasts(make_runs([5, 6, 7], scores), "size")["verdict"].item() == expected


def test_compute_contrasts_corrects_over_all_pairs_and_uses_common_seeds():
    runs = make_runs([0, 0, 0, 9], [2, 3, 4], [-5, 4, 9, 1])
    assert compute_contrasts(runs[runs["size"] < 2], "size")["verdict"].item() == "higher"
    table = compute_contrasts(runs, "size")
    assert table[["baseline", "value", "seeds"]].to_numpy().tolist() == [[0, 1, 3], [0, 2, 4], [1, 2, 3]]
    assert table["p_value"][0] == pytest.approx(3 * (1 - math.sqrt(27 / 29)))
    assert table["verdict"][0] == "inconclusive"


def test_compute_contrasts_returns_no_rows_for_one_level():
    assert compute_contrasts(make_runs([1, 2]), "size").empty
    assert compute_contrasts(make_runs(), "size").empty


@pytest.mark.parametrize("column", ["width", "dataset"])
def test_compute_contrasts_rejects_mixed_widths_and_datasets(column):
    runs = make_runs([1, 2], [3, 5]).assign(**{column: [1, 1, 1, 2]})
    with pytest.raises(InputError, match=f"differ in {column}"):
        compute_contrasts(runs, "size")


def test_adjust_p_values_is_monotonic_and_capped():
    adjusted = adjust_p_values(np.array([0.7, 0.01, 0.011, 0.6]))
    np.testing.assert_allclose(adjusted, [1, 0.04, 0.04, 1])


@pytest.mark.parametrize(("effect_size", "expected"), [(0.2, 199), (0.5, 34), (-0.8, 15), (0, math.inf)])
def test_compute_required_seeds_matches_standard_sample_sizes(effect_size, expected):
    assert compute_required_seeds(2 * effect_size, 2) == expected


@pytest.mark.parametrize(("difference", "margin", "verdict"), [(0.8, None, "higher"), (0.3, 1.0, "equivalent")])
def test_compute_required_seeds_gives_80_percent_power_in_simulation(difference, margin, verdict):
    seed_count = compute_required_seeds(difference, 1, 3, margin)
    samples = np.random.default_rng(0).normal(difference, 1, (seed_count, 4000))
    if verdict == "higher":
        p_values = stats.ttest_1samp(samples, 0).pvalue
    else:
        lower = stats.ttest_1samp(samples, -margin, alternative="greater")
        p_values = np.maximum(lower.pvalue, stats.ttest_1samp(samples, margin, alternative="less").pvalue)
    assert 0.78 < np.mean(p_values < 0.05 / 3) < 0.85


def test_compute_required_seeds_handles_degenerate_inputs():
    assert compute_required_seeds(1, 0) == 2
    assert compute_required_seeds(1, math.nan) == math.inf
    assert compute_required_seeds(1.5, 1, margin=1) == math.inf


def test_decompose_variance_recovers_orthogonal_terms():
    block, batch, seed = 2 * np.indices((2, 2, 2)).reshape(3, -1) - 1
    oa = 90 + 5 * block + 4 * batch + 3 * block * batch + 2 * seed + block * seed
    runs = pd.DataFrame({"block": block, "batch": batch, "seed": seed, "oa": oa})
    expected = {"block": 25, "batch": 16, "interaction": 9, "seed": 4, "residual": 1}
    assert (decompose_variance(runs, ["block", "batch"]) * 55 / 100).to_dict() == pytest.approx(expected)
    with pytest.raises(InputError, match="exactly one run"):
        decompose_variance(runs[1:], ["block", "batch"])
