import numpy as np
import pytest

from opengf_lib import methods
from opengf_lib.geometry import partition


def test_partition_cloud_assigns_each_point_to_one_core_and_skips_empty_area():
    rng = np.random.default_rng(0)
    corridor = rng.uniform(0, 30_000, (50_000, 1)) + rng.uniform(0, 100, (50_000, 3))
    xyz = np.concatenate([corridor, [[-4e6, 0, 0], [9e5, 9e5, 0]]])
    core_counts, area = np.zeros(len(xyz)), 0
    for indices, core_mask in partition.partition_cloud(xyz):
        core_counts[indices] += core_mask
        area += np.ptp(xyz[indices, :2], axis=0).prod()
    assert (core_counts == 1).all()
    assert area < 30_000**2 / 5


@pytest.mark.parametrize(("method", "parameters", "radius"), [("reliefnet", {}, 500), ("pmf", {"window": 300}, 750)])
def test_classify_overlaps_partitions_by_the_context_radius(method, parameters, radius, monkeypatch):
    xyz = np.random.default_rng(0).uniform(0, [6000, 3000, 1], (50_000, 3))
    margins = []

    def record_margin(points, core_mask):
        margins.append(np.ptp(points[:, 0]) - np.ptp(points[core_mask, 0]))
        return core_mask

    monkeypatch.setattr(methods, "configure_method", lambda *_, **__: record_margin)
    assert methods.classify(xyz, method, **parameters).all()
    assert margins == pytest.approx([radius] * 2, abs=2)
