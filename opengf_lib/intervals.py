"""Confidence intervals and significance tests: a spatial block bootstrap, and contrasts paired by training seed."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from opengf_lib.errors import InputError, require_between

ALPHA = 0.05
POWER = 0.8
MAX_SEEDS = 1000
BLOCK_SCORES = ("oa", "clear_error", "rmse")
BLOCK_SUMS = ("points", "errors", "clear_points", "clear_errors", "pixels", "squared_error")
Weights = Callable[[int], np.ndarray]  # from a count of units to (resamples, count) weights
CONTRAST_COLUMNS = ["score", "baseline", "value", "seeds", "difference", "sd"]


def bootstrap_scores(
    blocks: pd.DataFrame, draws: int = 2000, seed: int = 0, by: str = "method", resample_sites: bool = False
) -> pd.DataFrame:
    """Resample OA, clear error and terrain RMSE with a paired spatial block bootstrap.

    Each score is the mean over the sites. Within a site, blocks are sampled with replacement, alike for all methods.

    Parameters
    ----------
    blocks : DataFrame
        Rows of `Evaluator.score_blocks`, for every method on the same sites.
    draws, seed : int
        The number of resamples, and their seed.
    by : str
        The column that names the method.
    resample_sites : bool
        Also sample the sites with replacement, so that an interval covers other sites and not only other blocks.

    Returns
    -------
    DataFrame
        One row per resample, and one column per score and method.

    Raises
    ------
    InputError
        If a method lacks a site or a block, or has one twice.
    """
    require_between(1, 1e6, integer=True, draws=draws)
    rng = np.random.default_rng(seed)

    def sample_weights(count: int) -> np.ndarray:
        return rng.multinomial(count, np.full(count, 1 / count), draws)

    return _average_scores(blocks, by, sample_weights, sample_weights if resample_sites else _get_unit_weights)


def summarise_scores(
    blocks: pd.DataFrame, draws: int = 2000, seed: int = 0, by: str = "method", resample_sites: bool = False
) -> pd.DataFrame:
    """Return each method's `value` of each `score`, and its 95% confidence interval from `low` to `high`.

    Parameters
    ----------
    blocks, draws, seed, by, resample_sites
        As in `bootstrap_scores`.
    """
    values = _average_scores(blocks, by, _get_unit_weights, _get_unit_weights).iloc[0]
    low, high = compute_percentile_interval(bootstrap_scores(blocks, draws, seed, by, resample_sites).to_numpy())
    table = pd.DataFrame({"value": values, "low": low, "high": high}).reset_index()
    return table[[by, "score", "value", "low", "high"]]


def compare_scores(
    blocks: pd.DataFrame, draws: int = 2000, seed: int = 0, by: str = "method", resample_sites: bool = False
) -> pd.DataFrame:
    """Return the `difference` in each `score` of every ordered pair of methods, with its paired 95% interval.

    Parameters
    ----------
    blocks, draws, seed, by, resample_sites
        As in `bootstrap_scores`.
    """
    values = _average_scores(blocks, by, _get_unit_weights, _get_unit_weights).iloc[0]
    resamples = bootstrap_scores(blocks, draws, seed, by, resample_sites)
    rows = []
    for score, (first, second) in itertools.product(BLOCK_SCORES, itertools.permutations(blocks[by].unique(), 2)):
        low, high = compute_percentile_interval(resamples[score, first] - resamples[score, second])
        rows.append((first, second, score, values[score, first] - values[score, second], low, high))
    return pd.DataFrame(rows, columns=[by, "minus", "score", "difference", "low", "high"])


def _get_unit_weights(count: int) -> np.ndarray:
    return np.ones((1, count))


def _average_scores(blocks: pd.DataFrame, by: str, weigh_blocks: Weights, weigh_sites: Weights) -> pd.DataFrame:
    """Return the scores under each row of weights. A site without a score, being NaN for all methods, is left out."""
    methods = blocks[by].unique()
    site_scores = []
    for site, rows in blocks.groupby("site", sort=False):
        if rows.duplicated([by, "block"]).any() or len(rows) != len(methods) * rows["block"].nunique():
            raise InputError(f"Every {by} needs exactly one row for each block of the site {site}.")
        table = rows.pivot(index="block", columns=by)
        weights = weigh_blocks(len(table))
        sums = {name: weights @ table[name][methods].to_numpy(float) for name in BLOCK_SUMS}
        with np.errstate(invalid="ignore"):
            oa = 100 - 100 * sums["errors"] / sums["points"]
            clear_error = 100 * sums["clear_errors"] / sums["clear_points"]
            site_scores.append([oa, clear_error, np.sqrt(sums["squared_error"] / sums["pixels"])])
    scores = np.array(site_scores)  # (site, score, resample, method)
    is_scored = ~np.isnan(scores).all(axis=3, keepdims=True)
    weights = weigh_sites(len(scores)).T[:, None, :, None] * is_scored
    with np.errstate(invalid="ignore"):
        means = (weights * np.where(is_scored, scores, 0)).sum(axis=0) / weights.sum(axis=0)
    columns = pd.MultiIndex.from_product([BLOCK_SCORES, methods], names=["score", by])
    return pd.DataFrame(np.hstack(list(means)), columns=columns)


def compute_percentile_interval(resamples: np.ndarray) -> np.ndarray:
    """Return the bounds of the 95% percentile interval of bootstrap resamples.

    Parameters
    ----------
    resamples : array
        The resamples run along the first axis.

    Examples
    --------
    >>> compute_percentile_interval(np.arange(201)).round(6).tolist()
    [5.0, 195.0]
    """
    # A resample has no score if none of its blocks has one.
    return pd.DataFrame(resamples).quantile([0.025, 0.975]).to_numpy().reshape(2, *np.shape(resamples)[1:])


def compute_contrasts(
    runs: pd.DataFrame, factor: str, scores: Sequence[str] = ("oa",), margin: float = 1.0
) -> pd.DataFrame:
    """Compare every pair of levels of `factor` with t-tests, paired by seed.

    Parameters
    ----------
    runs : DataFrame
        One row per training, with a `seed` column. Any other factor must be fully crossed, and is averaged over.
    factor : str
        The column to compare. In each pair, the level that appears first in `runs` is the baseline.
    scores : sequence of str
        The score columns. All pairs on all scores form one family for the Holm correction.
    margin : float
        The equivalence margin, in the unit of the scores.

    Returns
    -------
    DataFrame
        Per score and pair: the number of `seeds` that both levels have; the mean `difference` (`value` minus
        `baseline`), its `sd` over seeds and its unadjusted 95% interval (`low`, `high`); the Holm-adjusted `p_value`
        and `p_equivalence` (two one-sided tests); and a `verdict` of equivalent, higher, lower or inconclusive.

    Raises
    ------
    InputError
        If `runs` mixes network widths or datasets.
    """
    from scipy import stats

    for column in runs.columns.intersection(["width", "dataset"]):
        if column != factor and runs[column].nunique() > 1:
            raise InputError(f"Cannot pool runs that differ in {column}: {runs[column].unique().tolist()}.")
    rows = []
    for score in scores:
        means = runs.groupby(["seed", factor])[score].mean().unstack()
        for baseline, value in itertools.combinations(runs[factor].unique(), 2):
            differences = (means[value] - means[baseline]).dropna()
            rows.append((score, baseline, value, len(differences), differences.mean(), differences.std()))
    table = pd.DataFrame(rows, columns=CONTRAST_COLUMNS).astype({"seeds": int, "difference": float, "sd": float})
    distribution = stats.t(table["seeds"] - 1)
    standard_error = table["sd"] / np.sqrt(table["seeds"])
    half_width = distribution.isf(ALPHA / 2) * standard_error
    magnitude = table["difference"].abs()
    table["low"] = table["difference"] - half_width
    table["high"] = table["difference"] + half_width
    table["p_value"] = adjust_p_values(2 * distribution.sf(magnitude / standard_error))
    # Of the two one-sided tests, the one against the nearer margin has the larger p-value.
    table["p_equivalence"] = adjust_p_values(distribution.sf((margin - magnitude) / standard_error))
    direction = np.where(table["difference"] > 0, "higher", "lower")
    conditions = [table["p_equivalence"] < ALPHA, table["p_value"] < ALPHA]
    return table.assign(verdict=np.select(conditions, ["equivalent", direction], "inconclusive"))


def adjust_p_values(p_values: np.ndarray) -> np.ndarray:
    """Apply the Holm step-down correction. NaN values stay NaN, and do not count as tests.

    >>> adjust_p_values(np.array([0.04, 0.01, np.nan, 0.03])).round(6).tolist()
    [0.06, 0.03, nan, 0.06]
    """
    order = np.argsort(p_values)  # NaN sorts last
    multipliers = np.isfinite(p_values).sum() - np.arange(len(order))
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * multipliers)
    return adjusted.clip(max=1)


def compute_required_seeds(difference: float, sd: float, test_count: int = 1, margin: float | None = None) -> float:
    """Return the number of seeds at which a paired t-test reaches 80% power.

    Parameters
    ----------
    difference, sd : float
        The assumed true mean and standard deviation of the paired differences.
    test_count : int
        The size of the family. The test runs at the strictest level of the Holm correction, 0.05 / `test_count`.
    margin : float, optional
        If given, the test is for equivalence within this margin, and not for a difference from zero.

    Returns
    -------
    float
        A whole number, or infinity if 1,000 seeds are too few or `sd` is NaN.
    """
    from scipy import stats

    seed_counts = np.arange(2, MAX_SEEDS + 1)
    degrees = seed_counts - 1
    standard_error = max(sd, 1e-9) / np.sqrt(seed_counts)

    def compute_power(distance: float, alpha: float) -> np.ndarray:
        noncentrality = np.clip(distance / standard_error, -1e3, 1e3)  # SciPy returns NaN for extreme values
        return stats.nct.sf(stats.t.isf(alpha, degrees), degrees, noncentrality)

    alpha = ALPHA / test_count
    if margin is None:
        power = compute_power(abs(difference), alpha / 2)
    else:  # a lower bound on the probability that both one-sided tests reject
        power = compute_power(margin - difference, alpha) + compute_power(margin + difference, alpha) - 1
    sufficient = seed_counts[power >= POWER]
    return int(sufficient[0]) if len(sufficient) else math.inf


def decompose_variance(runs: pd.DataFrame, factors: Sequence[str], score: str = "oa") -> pd.Series:
    """Split the total sum of squares of `score` as in an analysis of variance (eta squared).

    Parameters
    ----------
    runs : DataFrame
        One row for every combination of `factors` and `seed`.
    factors : sequence of str
    score : str

    Returns
    -------
    Series
        The percentage due to each factor, to their `interaction` if there are several, to the `seed`, and the
        `residual`: the part of the seed's effect that differs between configurations.

    Raises
    ------
    InputError
        If a combination is missing or repeated.
    """
    columns = [*factors, "seed"]
    if runs.duplicated(columns).any() or len(runs) != runs[columns].nunique().prod():
        raise InputError(f"decompose_variance needs exactly one run for each combination of {columns}.")
    deviations = runs[score] - runs[score].mean()

    def sum_squares(*group_columns: str) -> float:
        return (deviations.groupby([runs[name] for name in group_columns]).transform("mean") ** 2).sum()

    terms = {name: sum_squares(name) for name in factors}
    if len(factors) > 1:
        terms["interaction"] = sum_squares(*factors) - sum(terms.values())
    terms["seed"] = sum_squares("seed")
    total = sum_squares(*columns)
    terms["residual"] = total - sum(terms.values())
    return 100 * pd.Series(terms) / total
