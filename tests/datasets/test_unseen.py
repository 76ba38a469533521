"""The unseen split. No test reads its points."""

import numpy as np
import pytest
from clouds import MAP_OFFSET, write_test_las

from opengf_lib.datasets import catalog
from opengf_lib.datasets.corpus import load_corpus
from opengf_lib.paths import hash_file
from opengf_lib.study.inputs import list_inputs
from opengf_lib.study.runner import plan_study


def test_load_split_identifies_unseen_sites_without_a_download(no_mirror):
    corpus = load_corpus("open")
    clouds = corpus.load_split("unseen")
    assert len({cloud.identity for cloud in clouds}) == 9
    assert [cloud.name for cloud in clouds] == list(corpus.unseen_sites)
    assert not {name.partition("/")[0] for name in [*corpus.sites, *corpus.checksums]} & corpus.unseen_sites.keys()
    assert corpus.unseen_sites["dk_village"].description.startswith("Row houses")
    assert load_corpus("simulated").load_split("unseen") == []


def test_load_test_sites_omits_the_case_with_outliers(no_mirror):
    corpus = load_corpus("open")
    sites = corpus.load_test_sites(50)
    assert [cloud.name for cloud in sites] == ["Test I", "Test II", "Test III"]
    assert [cloud.identity for cloud in sites] == [cloud.identity for cloud in corpus.load_split("test", 50)]


@pytest.mark.parametrize("profile", ["smoke", "laptop", "reference", "paper"])
def test_list_inputs_has_the_unseen_split_only_in_the_reference_profile(profile):
    plan = plan_study(profile, [], {})
    readers = [path.name[:2] for path in plan if "unseen" in dict(list_inputs(path.name[:2], plan[path]))]
    assert readers == (["04"] if profile == "reference" else [])


def test_read_site_crops_a_shared_file_to_a_half_open_window(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENGF_DATA", str(tmp_path))
    (tmp_path / "city").mkdir()
    xyz = MAP_OFFSET + np.array([[0, 0, 1], [9, 9, 2], [10, 5, 3], [5, -1, 4]])
    path = write_test_las(tmp_path / "city" / "city.laz", xyz)
    file = {"name": path.name, "url": "http://127.0.0.1/city.laz", "sha256": hash_file(path), "bytes": 1}
    window = [500_000, 5_400_000, 500_010, 5_400_010]
    entry = {"epsg": 32632, "directory": "city", "window": window, "files": [file]}
    assert catalog.read_site("city_centre", entry).xyz[:, 2].tolist() == [1, 2]
