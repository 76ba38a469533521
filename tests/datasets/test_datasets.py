import dataclasses

import laspy
import numpy as np
import pyproj
import pytest
from clouds import MAP_OFFSET

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets import catalog, recipe, scenes
from opengf_lib.datasets.benchmarks import list_opengf_sites, read_isprs, write_opengf
from opengf_lib.datasets.corpus import load_corpus
from opengf_lib.datasets.published import published_table
from opengf_lib.datasets.simulator import add_outliers, simulate
from opengf_lib.datasets.site import TEST_SPLITS, Site
from opengf_lib.errors import InputError


def test_site_load_converts_feet_and_drops_overlap(corpus, mirror):
    cloud = corpus.sites["ky_woodford"].load()
    raw = laspy.read(mirror / "ky_woodford" / "ky_woodford.laz")
    assert len(cloud) == 2_313_488 - np.sum(raw.classification == 17)
    assert cloud.ground.sum() == 986_653
    np.testing.assert_allclose(np.ptp(cloud.xyz, axis=0), np.array([3280, 1970, 233]) * 0.3048, atol=0.5)


def test_site_load_caches_per_source_and_window(house):
    reads = []

    def read_window(window):
        reads.append(window)
        return house.crop_window(window)

    site = Site("a", "train", "S1", "", read_window, source={"files": 1})
    uncached = Site("a", "train", "S1", "", house.crop_window)
    for window in (0, 20, 0, 20.0):
        assert (site.load(window).name, site.load(window).fingerprint) == ("a", uncached.load(window).fingerprint)
    assert len(reads) == 2
    dataclasses.replace(site, source={"files": 2}).load().xyz.min()
    assert len(reads) == 3


def test_site_load_order_is_independent_of_source_order():
    rng = np.random.default_rng(0)
    cloud = PointCloud(rng.integers(0, 9, (3000, 3)) + MAP_OFFSET, rng.integers(1, 3, 3000).astype(np.uint8))
    first, second = (Site("a", "train", "S1", "", lambda window: cloud[rng.permutation(3000)]).load() for _ in range(2))
    assert first.fingerprint == second.fingerprint != cloud.fingerprint


def test_merge_classes_drops_overlap_and_maps_unknown_classes_to_non_ground():
    cloud = PointCloud(np.eye(3) * 50, np.array([2, 2, 64]), {"overlap": np.array([0, 1, 0])})
    assert recipe.merge_classes(cloud).labels.tolist() == [2, 1]


def test_cut_blocks_partitions_points():
    x, y = np.mgrid[0:1001:50, 0:701:50].reshape(2, -1)
    blocks = recipe.cut_blocks(PointCloud(np.column_stack([x, y, x]) + MAP_OFFSET, name="town"))
    assert [len(block) for block in blocks] == [10 * 10, 10 * 5, 11 * 10, 11 * 5]
    assert len(np.unique(np.concatenate([block.xyz for block in blocks]), axis=0)) == len(x)


def test_choose_splits_selects_one_validation_block_per_scene():
    scene_types = ["S1"] * 5 + ["S2"] * 2 + ["S3"]
    splits = recipe.choose_splits(scene_types)
    assert [scene for scene, split in zip(scene_types, splits, strict=True) if split != "train"] == ["S1", "S2"]


def test_statistics_match_known_cloud(house):
    row = recipe.statistics([house]).iloc[0]
    assert (row["hectares"], row["points_per_m2"], row["outliers"]) == (1, 4, 0)
    assert row["ground_percent"] == pytest.approx(100 - 2.56, abs=0.2)


def test_describe_scene_measures_slope_and_roofs(house):
    description = scenes.describe_scene(house)
    assert description["slope"] == pytest.approx(np.degrees(0.02), abs=0.3)
    assert 12**2 <= description["largest_roof_m2"] <= 16**2
    assert scenes.suggest_scene(**scenes.describe_scene(simulate("S1", 300, 2))) == "S1"
    assert scenes.suggest_scene(**scenes.describe_scene(simulate("S9", 300, 2))) == "S9"


def test_write_opengf_round_trips_case_insensitively(tmp_path, house):
    cloud = add_outliers(PointCloud(house.xyz + MAP_OFFSET, house.labels))
    parts = [("train", "S1"), ("train", "S1"), ("train", "S9"), ("validation", "S3"), *((s, "") for s in TEST_SPLITS)]
    paths = write_opengf(tmp_path, [(cloud, *part) for part in parts])
    assert [path.relative_to(tmp_path).as_posix() for path in paths[1:5]] == [
        "Training/Metropolis/S1/S1_2.laz",
        "Training/Mountain/S9/S9_1.laz",
        "Validation/S3_v.laz",
        "Test/T1.laz",
    ]
    paths[3].rename(paths[3].with_name("s3_V.LAZ"))
    sites = list_opengf_sites(tmp_path)
    assert sorted((site.split, site.scene) for site in sites) == sorted(parts)
    np.testing.assert_allclose(sites[0].read(0).xyz, cloud.xyz, atol=0.00051, rtol=0)
    np.testing.assert_array_equal(sites[0].read(0).labels, cloud.labels)


def test_list_opengf_sites_visits_symlinked_directories_once(tmp_path, house):
    write_opengf(tmp_path / "disk", [(house[:9], split, "S1") for split in ("train", "validation", *TEST_SPLITS)])
    root = tmp_path / "opengf"
    root.mkdir()
    for directory in (tmp_path / "disk").iterdir():
        (root / directory.name).symlink_to(directory)
    (tmp_path / "disk" / "Test" / "loop").symlink_to(root)
    (root / "Test again").symlink_to(root / "Test")
    assert sorted(site.name for site in list_opengf_sites(root)) == ["S1_1", "S1_V", "T1", "T2", "T3"]


def test_get_centre_matches_points_of_potree_sites(corpus):
    for name, entry in catalog.read_catalog()["sites"].items():
        if "potree" in entry:
            assert corpus.sites[name].load().find_centre().tolist() == catalog.get_centre(entry).tolist(), name


def test_load_corpus_and_read_isprs_report_source_and_path_of_missing_files(no_mirror, cache):
    with pytest.raises(InputError, match=r"github\.com/Nathan-UW/OpenGF") as caught:
        load_corpus("opengf")
    assert str(cache / "opengf") in str(caught.value)
    with pytest.raises(InputError, match=r"neilpy.*OPENGF_DATA"):
        read_isprs(cache / "samp11.txt")


def test_read_isprs_maps_label_0_to_ground(tmp_path):
    path = tmp_path / "samp11.txt"
    path.write_bytes(b"\xef\xbb\xbf1.5\t2\t3\t0\r\n\r\n4\t5\t6\t1\r\n")
    assert read_isprs(path).ground.tolist() == [True, False]
    path.write_text("1 2 3 2\n")
    with pytest.raises(InputError, match="the last 0 or 1"):
        read_isprs(path)


@pytest.mark.parametrize("number", [4, 5, 6, 8, 9])
def test_published_table_qin_oa_is_consistent_with_iou(number):
    table = published_table("qin2023", number)
    keys = [key for key in ("method", "site", "grid_m") if key in table]
    wide = table.pivot_table("value", keys, "metric")
    implied = 100 - 1 / (1 / (100 - wide["iou1"]) + 1 / (100 - wide["iou2"]) - 0.01)
    np.testing.assert_allclose(wide["oa"], implied, atol=0.04)


@pytest.mark.parametrize("number", [10, 11, 12])
def test_published_table_qin_means_match_samples_unless_noted(number):
    table = published_table("qin2023", number)
    printed = table.query("site == 'mean'").set_index("method")
    difference = abs(table.query("site != 'mean'").groupby("method")["value"].mean() - printed["value"])
    assert set(difference[difference > 0.011].index) == set(printed.dropna().index if "note" in printed else [])


@pytest.mark.parametrize("number", [1, 2, 4])
def test_published_table_nurunnabi_iou_is_consistent_with_f1_unless_noted(number):
    table = published_table("nurunnabi2021", number).query("class_name != 'mean' and note.isna()")
    wide = table.pivot_table("value", list(table.columns[:6]), "metric")[["f1", "iou"]].dropna()
    assert len(wide) > 20
    np.testing.assert_allclose(wide["iou"], 100 * wide["f1"] / (200 - wide["f1"]), atol=0.21)


def test_published_table_descriptive_tables_are_complete():
    assert [len(published_table("qin2023", number)) for number in (1, 2, 7)] == [14, 3, 18]
    counts = published_table("nurunnabi2021", 3).pivot_table("points", "class_name", "split")
    assert counts.drop("all").sum().tolist() == counts.loc["all"].tolist()


def test_locate_sites_needs_no_datum_grid(corpus):
    was_enabled = pyproj.network.is_network_enabled()
    pyproj.network.set_network_enabled(True)  # as conda-forge sets it; the tests' proxy refuses every request
    try:
        locations = corpus.locate_sites().set_index("site")
    finally:
        pyproj.network.set_network_enabled(was_enabled)
    expected = {"ky_frankfort": (-84.87, 38.21), "nl_delft_old_town": (4.36, 52.01)}
    np.testing.assert_allclose(
        locations.loc[list(expected), ["longitude", "latitude"]], list(expected.values()), atol=0.03
    )


def test_load_split_appends_supplementary_sites_only_on_request(corpus):
    for split, expected in {
        "train": ["nz_westport_rainforest"],
        "validation": ["nz_coromandel", "nz_ripapa_island"],
    }.items():
        default_names = [cloud.name for cloud in corpus.load_split(split)]
        assert [cloud.name for cloud in corpus.load_split(split, supplementary=True)] == default_names + expected
    assert not [name for name in [*corpus.sites, *corpus.checksums] if name.startswith("nz_")]


@pytest.mark.parametrize(
    ("name", "thinned_ground", "class_counts"),
    [
        ("nz_westport_rainforest", True, [0, 417_202, 11_808]),
        ("nz_coromandel", True, [480, 573_964, 9904]),
        ("nz_ripapa_island", False, [0, 11_626, 26_826]),
    ],
)
def test_site_load_maps_classes_of_supplementary_sites(name, thinned_ground, class_counts, corpus):
    site = corpus.supplementary_sites[name]
    assert site.thinned_ground == thinned_ground
    assert np.bincount(site.load().classes).tolist() == class_counts
