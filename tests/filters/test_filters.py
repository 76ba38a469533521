import bench
import numba
import numpy as np
import pytest
from clouds import FILTERS, MAP_OFFSET, make_house
from reference import filters as reference_filters

from opengf_lib import classify
from opengf_lib.datasets.simulator import add_outliers, simulate
from opengf_lib.errors import InputError
from opengf_lib.filters import csf, pmf, ptd, smrf
from opengf_lib.filters.denoise import detect_isolated_low_points
from opengf_lib.filters.noise_sheets import detect_noise_sheets
from opengf_lib.methods import resolve_settings

parametrize_filters = pytest.mark.parametrize("method", FILTERS)
parametrize_filters_and_reliefnet = pytest.mark.parametrize("method", [*FILTERS, "reliefnet"])


def compute_agreement(first, second):
    return np.mean(first == second)


@parametrize_filters_and_reliefnet
def test_classify_labels_a_horizontal_plane_as_ground(method, house):
    assert classify(house.xyz * [1, 1, 0], method).all()


@parametrize_filters_and_reliefnet
def test_classify_separates_a_small_roof_from_ground(method):
    shed = make_house(roof=8)
    ground = classify(shed.xyz, method)
    assert not ground[~shed.ground].any()
    assert ground[shed.ground].mean() > 0.99


@parametrize_filters_and_reliefnet
def test_classify_is_invariant_to_translation_and_a_distant_outlier(method, house):
    translated = classify(house.xyz + MAP_OFFSET, method)
    assert compute_agreement(translated, classify(house.xyz, method)) >= 0.999
    with_outlier = classify(np.concatenate([house.xyz + MAP_OFFSET, [[0, 0, 0]]]), method)
    assert with_outlier.tolist() == [*translated, False]


@parametrize_filters_and_reliefnet
def test_classify_labels_duplicate_points_equally(method):
    xyz = simulate("S5", 60).xyz
    first, second = np.split(classify(np.concatenate([xyz, xyz]), method), 2)
    np.testing.assert_array_equal(first, second)
    assert compute_agreement(first, classify(xyz, method)) > 0.999


@parametrize_filters_and_reliefnet
def test_classify_is_independent_of_the_thread_count(method):
    xyz = simulate("S5", 220, 1).xyz
    expected = classify(xyz, method)
    numba.set_num_threads(1)
    try:
        np.testing.assert_array_equal(classify(xyz, method), expected)
    finally:
        numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)


@parametrize_filters
@pytest.mark.parametrize("step", [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0.7, 0.7, 0)])
@pytest.mark.parametrize("count", [0, 1, 2, 50])
def test_classify_labels_collinear_points_as_ground(method, step, count):
    assert classify(np.arange(count)[:, None] * np.array(step) + MAP_OFFSET, method).tolist() == [True] * count


@parametrize_filters_and_reliefnet
def test_classify_handles_points_on_the_grid_boundary(method):
    x, y = np.mgrid[:41, :41].reshape(2, -1)
    assert classify(np.column_stack([x, y, 0.02 * x]), method).all()


@parametrize_filters_and_reliefnet
def test_classify_labels_every_point_of_small_random_clouds(method):
    rng = np.random.default_rng(0)
    for _ in range(40):
        xyz = (rng.random((rng.integers(3, 60), 3)) * 10 ** rng.uniform(-2, 2.3, 3)).round(rng.integers(0, 3))
        assert classify(xyz, method).shape == (len(xyz),)


def test_classify_handles_800_points_per_square_metre():
    dense = make_house(size=50, density=800)
    assert compute_agreement(classify(dense.xyz), dense.ground) >= 0.999


@parametrize_filters_and_reliefnet
@pytest.mark.parametrize("seed", range(3))
def test_classify_rejects_low_outliers(method, seed, house):
    low = house.xyz[np.random.default_rng(seed).choice(np.flatnonzero(house.ground), 40)] - [0.1, 0.1, 20]
    ground = classify(np.concatenate([house.xyz, low]), method)
    assert not ground[-40:].any()
    assert ground[:-40][house.ground].mean() > 0.99


def make_sheet(cloud, depth, point_count=400, thickness=15):
    """Return points under the central 40 m of a cloud, from `depth` metres below its lowest ground."""
    corner = [*cloud.xyz[:, :2].mean(axis=0) - 20, cloud.xyz[:, 2].min() - depth - thickness]
    return corner + np.random.default_rng(0).uniform(0, [40, 40, thickness], (point_count, 3))


@parametrize_filters_and_reliefnet
def test_classify_rejects_a_noise_sheet_and_keeps_ground(method, house):
    ground = classify(np.concatenate([house.xyz, make_sheet(house, 80)]), method)
    assert not ground[len(house) :].any()
    assert ground[: len(house)][house.ground].mean() > 0.99


@pytest.mark.parametrize(("scene", "density"), [("S2", 4), ("S7", 8), ("S9", 4), ("S3", 0.5)])
@pytest.mark.parametrize(("depth", "thickness"), [(12, 0.1), (40, 15), (3000, 2)])
def test_detect_noise_sheets_finds_exactly_the_sheet(scene, density, depth, thickness):
    cloud = simulate(scene, 150, density)
    noise = detect_noise_sheets(np.concatenate([cloud.xyz, make_sheet(cloud, depth, int(600 * density), thickness)]))
    assert not noise[: len(cloud)].any()
    assert noise[len(cloud) :].all()


@pytest.mark.parametrize("width", [8, 20, 40])
def test_detect_noise_sheets_keeps_a_courtyard_and_the_ground_under_a_detached_canopy(width, house):
    level = house.xyz * [1, 1, 0]
    courtyard = (abs(level[:, :2] - 47) < width / 2).all(axis=1)
    assert not detect_noise_sheets(level - np.outer(courtyard, [0, 0, 30])).any()
    assert not detect_noise_sheets(level - np.outer(np.arange(len(level)) % (2 * width) == 0, [0, 0, 30])).any()


def test_classify_fails_on_low_outliers_without_denoise(house):
    noisy = add_outliers(house, low_fraction=1)
    assert compute_agreement(classify(noisy.xyz, "pmf", denoise=False), noisy.ground) < 0.8


@pytest.mark.parametrize("scene", ["S2", "S8", "S9"])
def test_detect_isolated_low_points_finds_outliers_and_keeps_ground(scene):
    cloud = add_outliers(simulate(scene, 150), low_fraction=1)
    noise = detect_isolated_low_points(cloud.xyz)
    assert noise[cloud.labels == 0].mean() > 0.95
    assert noise[cloud.ground].mean() < 0.0005


@parametrize_filters
@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "wide", None])
def test_classify_names_each_invalid_parameter(method, value, house):
    for name in resolve_settings(method):
        with pytest.raises(InputError, match=f"^{name} must be"):
            classify(house.xyz[:500], method, **{name: value})


@pytest.mark.parametrize(
    ("method", "settings"),
    [("smrf", {"window": 80, "slope": 0.05}), ("pmf", {"window": 260}), ("ptd", {"building_size": 160})],
)
def test_classify_removes_a_wide_roof_with_a_wide_window(method, settings):
    hall = make_house(size=300, density=1, roof=150, height=10, slope=0)
    assert classify(hall.xyz, method)[~hall.ground].mean() > 0.5
    assert compute_agreement(classify(hall.xyz, method, **settings), hall.ground) > 0.999


def test_list_radii_has_linear_total_cost():
    assert list(smrf.list_radii(32)) == list(range(1, 33))
    assert sum(smrf.list_radii(400)) < 2.3 * sum(smrf.list_radii(200))


def test_iterate_openings_follows_the_published_schedule(house):
    steps = [step[:2] for step in pmf.iterate_openings(house.xyz, cell=0.5, window=8, slope=0.3, max_distance=1)]
    np.testing.assert_allclose(steps, [(1.5, 0.15), (2.5, 0.45), (4.5, 0.75), (8.5, 1.0)])


def test_pmf_adds_no_ground_with_a_wider_window():
    xyz = simulate("S5", 100).xyz
    narrow, wide = (classify(xyz, "pmf", window=window) for window in (9, 65))
    assert not (wide & ~narrow).any()
    assert (narrow & ~wide).any()


def test_ptd_reaches_the_rim_of_a_cliff_only_with_mirroring():
    xy = np.random.default_rng(0).uniform(0, 120, (30_000, 2))
    xyz = np.column_stack([xy, 25.0 * (xy[:, 0] > 50)])
    missed = {mirror: np.mean(~ptd.ptd(xyz, angle=10, distance=0.5, mirror=mirror)) for mirror in (False, True)}
    assert missed[True] < 0.01 < 0.05 < missed[False]


def test_ptd_requires_both_angle_and_distance():
    square = [[x, y, 0] for x in (0, 20) for y in (0, 20)]
    xyz = np.array([*square, [10, 9, 1.5]])  # 13.5 m from the nearest corner: 6.4 degrees
    assert ptd.ptd(xyz, angle=7, distance=1.6)[-1]
    assert not ptd.ptd(xyz, angle=6, distance=1.6)[-1]
    assert not ptd.ptd(xyz, angle=7, distance=1.4)[-1]


@pytest.mark.parametrize(("scene", "density", "spacing"), [("S5", 1.5, 1.5), ("S7", 1, 2.1), ("S4", 3, 9)])
def test_mcc_matches_the_reference_implementation(scene, density, spacing):
    xyz = simulate(scene, 30, density, seed=3).xyz
    xyz = xyz[np.unique(xyz[:, :2], axis=0, return_index=True)[1]]  # the reference needs one return per pulse
    actual = classify(xyz, "mcc", denoise=False, spacing=spacing)
    assert 0.1 < actual.mean() < 0.99
    np.testing.assert_array_equal(actual, reference_filters.mcc(xyz, spacing))


def test_mcc_uses_the_lowest_return_of_each_pulse():
    forest = simulate("S7", 60)
    assert compute_agreement(classify(forest.xyz, "mcc"), forest.ground) > 0.9


@pytest.mark.parametrize(("shape", "rigidness"), [((9, 30), 3), ((14, 6), 1), ((45, 50), 2)])
def test_simulate_cloth_matches_the_sequential_reference(shape, rigidness):
    z = np.random.default_rng(0).normal(0, 0.3, shape).cumsum(axis=1)
    xyz = np.column_stack([*np.indices(shape)[::-1].reshape(2, -1), z.ravel()]).astype(float)
    start = z.min() - 0.05
    _, cloth = csf.simulate_cloth(xyz, rigidness=rigidness, iterations=14, smooth_slopes=False)
    expected = reference_filters.simulate_cloth(start - np.pad(z, (2, 1), "edge"), 14, rigidness)
    np.testing.assert_allclose(cloth, start - expected, atol=1e-4)


@pytest.mark.parametrize(
    "stride", [3, pytest.param(1, marks=pytest.mark.slow)]
)  # the reference programs take minutes on all 15
@pytest.mark.parametrize(("method", "min_agreement"), [("smrf", 98), ("pmf", 98), ("csf", 95)])
def test_classify_agrees_with_the_reference_program(method, min_agreement, stride, isprs, peers):
    isprs = isprs[::stride]
    actual = [classify(cloud.xyz, method, denoise=False) for cloud in isprs]
    expected = [bench.run_program(bench.REFERENCES[method], cloud.xyz)[0] for cloud in isprs]
    assert 100 * compute_agreement(np.concatenate(actual), np.concatenate(expected)) >= min_agreement
    if method == "csf":
        truth = [cloud.ground for cloud in isprs]
        accuracy = np.mean(list(map(compute_agreement, actual, truth, strict=True)))
        expected_accuracy = np.mean(list(map(compute_agreement, expected, truth, strict=True)))
        assert accuracy == pytest.approx(expected_accuracy, abs=0.003)


@pytest.mark.parametrize(("method", "min_accuracy"), [("smrf", 94.9), ("ptd", 90)])
def test_classify_reaches_minimum_accuracy_on_isprs(method, min_accuracy, isprs):
    assert len(isprs) == 15
    assert (
        100 * np.mean([compute_agreement(classify(cloud.xyz, method), cloud.ground) for cloud in isprs]) >= min_accuracy
    )
