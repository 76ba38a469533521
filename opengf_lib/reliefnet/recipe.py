"""The training recipe of ReliefNet's shipped weights. Each stage starts from the weights of the previous one."""

from dataclasses import dataclass, replace
from typing import Any

from opengf_lib.cloud import PointCloud
from opengf_lib.datasets.corpus import Corpus
from opengf_lib.terrain import height_above_ground
from opengf_lib.training.loop import Schedule

AMBIGUOUS_HEIGHT = 0.7  # metres: where the ground class is thinned, lower points may be ground under another class


@dataclass(frozen=True)
class Stage:
    """One training run: the name of its checkpoint, ReliefNet's settings and the schedule."""

    name: str
    settings: dict[str, Any]
    schedule: Schedule
    supplementary: bool = False  # whether it also trains on the corpus's supplementary sites

    def load_training_clouds(self, corpus: Corpus, window: float = 0) -> list[PointCloud]:
        """Return the training sites as central squares of `window` metres; 0 is the whole site."""
        thinned = {name for name, site in corpus.supplementary_sites.items() if site.thinned_ground}
        clouds = corpus.load_split("train", window, self.supplementary)
        return [cloud.derive(["ambiguous"], _mark_ambiguous) if cloud.name in thinned else cloud for cloud in clouds]


def _mark_ambiguous(cloud: PointCloud) -> PointCloud:
    is_low = abs(height_above_ground(cloud.xyz, cloud.ground)) < AMBIGUOUS_HEIGHT
    return replace(cloud, attributes={"ambiguous": is_low & ~cloud.ground})


_BASE = Schedule(15_000, batch_size=8, validations=12, validation_crops=240)
RELIEFNET_STAGES = (
    Stage("reliefnet_first_stage", {}, _BASE),
    Stage(
        "reliefnet_second_stage",
        {"refinement": True},
        replace(_BASE, steps=20_000, seed=1, validations=2, rate_scale=0.6, hard_scene_fraction=0.6),
    ),
    Stage(
        "reliefnet_third_stage",
        {"refinement": True},
        replace(_BASE, steps=6000, seed=2, validations=2, rate_scale=0.25, hard_scene_fraction=0.2),
    ),
    Stage(
        "reliefnet",
        {
            "refinement": True,
            "simulated": 0.7,
            "extended_scene_fraction": 0.45,
            "max_ground_weight": 4,
            "weight_averaging": True,
        },
        replace(_BASE, steps=7000, seed=3, validations=1, rate_scale=0.5, hard_scene_fraction=0.35),
        supplementary=True,
    ),
)
