import numpy as np

from opengf_lib.geometry.ordering import order_by_position


def test_order_by_position_is_lexicographic():
    xyz = np.random.default_rng(0).integers(0, 12, (900, 3)) / 100 + 5e6
    order, repeated = order_by_position(xyz)
    assert xyz[order].tolist() == sorted(xyz.tolist())
    assert (~repeated).sum() == len(np.unique(xyz[:, :2], axis=0))
