"""Networks that are small enough to train in a test."""

import torch

from opengf_lib.models.network import PointNetwork
from opengf_lib.models.randla import RandLANet


class HeightNetwork(PointNetwork):
    """A user-defined network: logistic regression on the height above the crop's lowest point."""

    def __init__(self):
        super().__init__(crop_points=1024)
        self.linear = torch.nn.Linear(1, 2)

    def collate_crops(self, crops):
        return {"height": torch.cat([torch.from_numpy(crop[:, 2:] - crop[:, 2].min()) for crop in crops])}

    def forward(self, batch):
        return self.linear(batch["height"] - 3)

    def get_learning_rate(self, progress):
        return 0.1


def build_randla(seed=0):
    torch.manual_seed(seed)
    return RandLANet(width=0.125, crop_points=1024)


def has_equal_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values(), strict=True))
