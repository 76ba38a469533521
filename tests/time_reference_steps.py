"""Time training steps of the networks and of their reference implementations, for benchmarks/bench.py.

python tests/time_reference_steps.py training|pointnet OUTPUT.csv
"""

import sys

import pandas as pd
from reference.networks import ReferenceNetwork
from reference.pointnet import ReferencePointNet

from opengf_lib.datasets.corpus import load_corpus, load_dataset
from opengf_lib.methods import METHODS, NETWORKS, get_recipe
from opengf_lib.models.pointnet import PointNet
from opengf_lib.study.sensitivity import SweepConfig, prepare_area
from opengf_lib.training.blocks import FEATURE_SETS
from opengf_lib.training.costs import measure_step_cost


def merge_costs(cost, reference_cost):
    return {**cost, "plain_seconds": reference_cost["seconds"], "plain_megabytes": reference_cost["megabytes"]}


def measure_training(corpus):
    """Yield the median of three alternating repeats, because the first also pays for memory allocation."""
    sites = corpus.load_split("validation")
    for name in NETWORKS:
        network = METHODS[name].load()(**get_recipe(name)[0])
        models = (network, ReferenceNetwork(name, network))
        repeats = [[measure_step_cost(model, sites, steps=8, device="cpu") for model in models] for _ in range(3)]
        medians = [pd.DataFrame(costs).median() for costs in zip(*repeats, strict=True)]
        yield {"network": name, **merge_costs(*medians)}


def measure_pointnet(corpus):
    dataset = load_dataset("french", corpus)
    areas = [prepare_area(cloud, dataset, SweepConfig()) for cloud in dataset.areas["train"]]
    for width, step_count in {0.25: 8, 1.0: 2}.items():
        models = (build(FEATURE_SETS["A"], len(dataset.classes), width) for build in (PointNet, ReferencePointNet))
        costs = [measure_step_cost(model, areas, 32, step_count, "cpu") for model in models]
        yield {"width": width, **merge_costs(*costs)}


if __name__ == "__main__":
    part, output_path = sys.argv[1:]
    measure_part = {"training": measure_training, "pointnet": measure_pointnet}[part]
    pd.DataFrame(measure_part(load_corpus("open"))).to_csv(output_path, index=False)
