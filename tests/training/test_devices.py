"""Device selection, thread pools, and their use in inference."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from opengf_lib import classify
from opengf_lib.errors import InputError
from opengf_lib.models.network import PointNetwork
from opengf_lib.training import inference
from opengf_lib.training.crops import SubsampledCloud
from opengf_lib.training.devices import choose_device, map_parallel, prefetch_results


@pytest.fixture
def four_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(thread_count)


def test_choose_device_rejects_cuda_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match="no CUDA GPU"):
        choose_device("cuda")


def test_prefetch_results_is_concurrent_and_ordered_for_a_gpu(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    barrier = threading.Barrier(3, timeout=20)  # it opens only if three jobs run concurrently

    def run_job(index):
        barrier.wait()
        return index

    jobs = (partial(run_job, index) for index in range(9))
    assert list(prefetch_results(jobs, torch.device("cuda"))) == list(range(9))


def test_map_parallel_divides_the_threads_keeps_the_order_and_restores_the_thread_count(four_threads):
    barrier = threading.Barrier(2, timeout=20)

    def run_job(index):
        barrier.wait()
        return index, torch.get_num_threads()

    jobs = [partial(run_job, index) for index in range(6)]
    assert list(map_parallel(jobs, 2)) == [(index, 2) for index in range(6)]
    with pytest.raises(ZeroDivisionError):
        list(map_parallel([lambda: 1 / 0] * 9, 2))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 4


def test_group_crops_yields_the_same_crops_for_any_batch_size(house):
    group_counts, indices = [], []
    for min_points in (1, 5000):
        rng = np.random.default_rng(0)
        scene = SubsampledCloud(house.xyz, 1.0, rng)
        groups = list(inference._group_crops(PointNetwork(crop_points=1024), scene, 0.1, min_points, rng))
        group_counts.append(len(groups))
        indices.append(np.concatenate([crop.indices for group in groups for crop in group]))
    assert group_counts[1] == math.ceil(group_counts[0] / 5)
    np.testing.assert_array_equal(*indices)


def test_predict_mask_uses_worker_threads_only_if_stateless_and_gives_the_same_labels(house, four_threads):
    threads = set()

    class ThresholdNetwork(PointNetwork):
        def forward(self, batch):
            threads.add(threading.current_thread())
            return torch.stack([batch["xyz"][:, 2], -batch["xyz"][:, 2]], dim=1)

    network = ThresholdNetwork(crop_points=1024)
    expected = classify(house.xyz, network)
    assert threads == {threading.current_thread()}
    network.stateless = True
    np.testing.assert_array_equal(classify(house.xyz, network), expected)
    assert len(threads) > 1
    assert 0 < expected.mean() < 1
