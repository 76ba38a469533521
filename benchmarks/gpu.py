"""Measure the networks on a CUDA GPU. Run nothing else on the machine meanwhile.

    python benchmarks/gpu.py [PART ...]

The parts are prediction, training and pointnet. All run by default.
"""

import statistics
import sys
import timeit
from functools import partial

import numpy as np
import torch

from opengf_lib import classify
from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.corpus import load_corpus, load_dataset, load_semantic_corpus
from opengf_lib.methods import LEARNED, METHODS
from opengf_lib.study.sensitivity import SweepConfig, run_config
from opengf_lib.training.costs import measure_step_cost

REPEAT_COUNT = 5
STEP_COUNT = 100


def load_test_cloud() -> PointCloud:
    """Return Test I, whole."""
    return load_corpus("open", ["ky_frankfort"]).load_split("test_i")[0]


def measure_prediction() -> None:
    """Print the median speed of `classify` with the shipped weights, and the agreement with the CPU's labels."""
    xyz = load_test_cloud().xyz
    for name in LEARNED:
        classify_on_gpu = partial(classify, xyz, name, device="cuda")
        agreement = np.mean(classify_on_gpu() == classify(xyz, name, device="cpu"))  # also the warm-up
        speeds = [len(xyz) / seconds / 1e6 for seconds in timeit.repeat(classify_on_gpu, number=1, repeat=REPEAT_COUNT)]
        print(
            f"{name}: {statistics.median(speeds):.2f} million points/s ({min(speeds):.2f} to {max(speeds):.2f}), "
            f"{agreement:.3%} of labels equal to the CPU's"
        )


def measure_training() -> None:
    """Print the mean time of a ReliefNet step of 8 crops, sampling included. The trained weights are discarded."""
    network = METHODS["reliefnet"].load()()
    clouds = [load_test_cloud()]
    measure_step_cost(network, clouds, 8, 20, "cuda")  # compiles the loops of the rarer scene types
    print(f"reliefnet: {measure_step_cost(network, clouds, 8, STEP_COUNT, 'cuda')['seconds']:.3f} s per training step")


def measure_pointnet() -> None:
    """Print the time of 50 epochs at the published width, with the height feature, validation and test labels."""
    dataset = load_dataset("french", load_semantic_corpus(["french"], "open"))
    run_config(dataset.crop_window(20), SweepConfig(width=1, budget=64), "cuda")  # warm-up on other clouds
    start_time = timeit.default_timer()
    result = run_config(dataset, SweepConfig(width=1, epochs=50), "cuda")
    seconds = timeit.default_timer() - start_time
    accuracy = np.trace(result["test"]) / np.sum(result["test"])
    print(f"pointnet: {seconds:.1f} s for {result['steps']} steps, test OA {accuracy:.1%}")


PARTS = {"prediction": measure_prediction, "training": measure_training, "pointnet": measure_pointnet}

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device.")
    if unknown_parts := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"Unknown parts {sorted(unknown_parts)}. Choose from: {', '.join(PARTS)}.")
    print(f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
