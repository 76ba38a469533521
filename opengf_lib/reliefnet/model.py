"""ReliefNet's layers and loss. Feature maps are (batch, channels, rows, columns), in channels-last memory format."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from opengf_lib.cloud import PointCloud
from opengf_lib.errors import require_between, require_boolean
from opengf_lib.models.network import Network
from opengf_lib.reliefnet.anchor_graph import build_anchor_graph
from opengf_lib.reliefnet.anchors import compute_ground_weights
from opengf_lib.reliefnet.compression import compress_heights
from opengf_lib.reliefnet.context import CONTEXT_FEATURES
from opengf_lib.reliefnet.features import CELL_FEATURES, POINT_FEATURES, compute_point_features, group_points_by_cell
from opengf_lib.reliefnet.inference import predict_relief
from opengf_lib.reliefnet.muon import Muon
from opengf_lib.reliefnet.refinement import GraphRefinement
from opengf_lib.reliefnet.torch_backend import TorchBackend
from opengf_lib.training.devices import Batch
from opengf_lib.training.loop import Schedule
from opengf_lib.training.samplers import Sampler

WIDTHS = (16, 32, 64, 80)  # channels on cells of 1, 2, 4 and 8 m
CONTEXT_LEVEL = 2
LEARNING_RATE = 0.003
AVERAGING_INTERVAL = 250  # steps
ANCHOR_BAND = 0.25  # metres above a ground anchor that count as ground when there is no point head


class Residual(nn.Sequential):
    """A pre-activation residual block. The last convolution is zero-initialised, so no normalisation is needed."""

    def __init__(self, channels: int, depth: int) -> None:
        convolutions = [nn.Conv2d(channels, channels, 3, padding=1) for _ in range(depth)]
        nn.init.zeros_(convolutions[-1].weight)
        super().__init__(*(layer for convolution in convolutions for layer in (nn.ReLU(), convolution)))

    def forward(self, features: Tensor, symmetry_index: int = 0) -> Tensor:
        *earlier, last = (_transform_kernels(layer, symmetry_index) for layer in self if isinstance(layer, nn.Conv2d))
        hidden = features.relu()
        for parameters in earlier:
            hidden = functional.conv2d(hidden, *parameters, padding=1).relu_()
        return functional.conv2d(hidden, *last, padding=1).add_(features)


class ReliefNet(Network):
    """A ground filter that uses coordinates only: a U-Net on 1 m cells, then an MLP on each point.

    Parameters
    ----------
    width : float
        Multiplier of the channel counts.
    simulated : float
        Fraction of the training scenes that come from the simulator. The rest are cropped from the training clouds.
    wide_context, point_head : bool
        Set to False to ablate the context features or the per-point MLP.
    refinement : bool
        Refine uncertain anchors with a graph network over their nearest neighbours.
    extended_scene_fraction : float
        Fraction of the simulated training scenes that are city centres, repeated structures and closed vegetation.
    max_ground_weight : float
        The loss weight of a ground point rises up to this value where few anchors are ground, as under closed forest.
    weight_averaging : bool
        End a training with the mean of the weights of its second half. Whether a walled platform is ground otherwise
        changes from one checkpoint to the next.

    Raises
    ------
    InputError
        If a parameter is out of range.
    """

    def __init__(
        self,
        width: float = 1.0,
        simulated: float = 0.6,
        wide_context: bool = True,
        point_head: bool = True,
        refinement: bool = False,
        extended_scene_fraction: float = 0.0,
        max_ground_weight: float = 1.0,
        weight_averaging: bool = False,
    ) -> None:
        require_between(0.1, 16, width=width)
        require_between(0, 1, simulated=simulated, extended_scene_fraction=extended_scene_fraction)
        require_between(1, 100, max_ground_weight=max_ground_weight)
        flags = {"wide_context": wide_context, "point_head": point_head}
        optional_flags = {"refinement": refinement, "weight_averaging": weight_averaging}
        require_boolean(**flags, **optional_flags)
        flags |= {name: True for name, is_set in optional_flags.items() if is_set}
        super().__init__(width=float(width), simulated=float(simulated), **flags)
        if extended_scene_fraction:
            self.settings["extended_scene_fraction"] = float(extended_scene_fraction)
        if max_ground_weight > 1:
            self.settings["max_ground_weight"] = float(max_ground_weight)
        widths = [round(width * channels) for channels in WIDTHS]
        hidden = 3 * widths[0]
        self.stem = nn.Conv2d(len(CELL_FEATURES), widths[0], 1)
        self.gradient_projections = nn.ModuleList(nn.Conv2d(4, channels, 1) for channels in widths)
        self.context = nn.Sequential(
            nn.Conv2d(len(CONTEXT_FEATURES), hidden, 1), nn.ReLU(), nn.Conv2d(hidden, widths[CONTEXT_LEVEL], 1)
        )
        self.encoders = nn.ModuleList(Residual(channels, 2 if level else 1) for level, channels in enumerate(widths))
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        self.bottom = Residual(widths[-1], 2)
        self.up = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 2, stride=2) for fine, coarse in pairwise(widths))
        self.decoders = nn.ModuleList(Residual(channels, 1) for channels in widths[:-1])
        self.anchor_head = nn.Linear(widths[0], 2)
        self.from_cell = nn.Linear(widths[0] + len(CELL_FEATURES), hidden)
        self.from_point = nn.Linear(POINT_FEATURES, hidden)
        self.point_head = nn.Sequential(
            nn.ReLU(True), nn.Linear(hidden, 2 * widths[0]), nn.ReLU(True), nn.Linear(2 * widths[0], 2)
        )
        self.refinement = GraphRefinement(widths[0]) if refinement else None
        self.to(memory_format=torch.channels_last)

    def build_sampler(self, clouds: Sequence[PointCloud], schedule: Schedule | None) -> Sampler:
        """Return the sampler of training batches, or of validation batches if `schedule` is None."""
        # Imported here so that inference does not load the simulator.
        from opengf_lib.reliefnet.mixture import Mixture
        from opengf_lib.reliefnet.sampler import RasterSampler

        simulated = self.settings["simulated"]
        if schedule is None:
            return RasterSampler(Mixture(clouds, min(simulated, 0.5), augment=False))
        extended_scene_fraction = self.settings.get("extended_scene_fraction", 0)
        mixture = Mixture(clouds, simulated, True, schedule.hard_scene_fraction, extended_scene_fraction)
        return RasterSampler(mixture, schedule.seed, self.settings.get("max_ground_weight", 1))

    def predict_mask(self, xyz: np.ndarray, query_mask: np.ndarray, *, device: str = "auto") -> np.ndarray:
        """Return the ground mask. Points outside `query_mask` are context only, and may be False."""
        return predict_relief(TorchBackend(self, device), xyz, query_mask)

    # The next three methods are the stages of `inference.Backend`. They are exported, so they use only torch.

    def predict_cells(
        self, cells: Tensor, surface: Tensor, context: Tensor, symmetry_index: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return the U-Net's embedding and ground logits. Arguments and results are indexed [crop, row, column].

        The U-Net runs on a symmetry of the raster, by applying the inverse symmetry to its much smaller kernels.
        """
        features = self.stem(cells.permute(0, 3, 1, 2))
        surface = surface.permute(0, 3, 1, 2)
        skips: list[Tensor] = []
        for level, encoder in enumerate(self.encoders):
            if level:
                surface = _pool_minimum(surface)
                parameters = _transform_kernels(self.down[level - 1], symmetry_index)
                features = functional.conv2d(skips[-1], *parameters, stride=2)
            if level == CONTEXT_LEVEL and self.settings["wide_context"]:
                features = features.add_(self.context(context.permute(0, 3, 1, 2)))
            gradients = _compute_gradients(surface, symmetry_index) / (1 + level)
            features = features.add_(self.gradient_projections[level](gradients))
            skips.append(encoder(features, symmetry_index))
        features = self.bottom(skips.pop(), symmetry_index)
        for level in reversed(range(len(self.up))):
            parameters = _transform_kernels(self.up[level], symmetry_index)
            features = functional.conv_transpose2d(features, *parameters, stride=2)
            features = self.decoders[level](features.add_(skips.pop()), symmetry_index)
        embedding = features.relu_().permute(0, 2, 3, 1)
        return embedding, self.anchor_head(embedding)[..., 0]

    def refine_nodes(
        self, embedding: Tensor, cells: Tensor, senders: Tensor, nodes: Tensor, edges: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the refined embedding and ground logit of each uncertain node."""
        residual = cast(GraphRefinement, self.refinement)(embedding, cells, senders, nodes, edges)
        refined = embedding[: edges.shape[1]] + residual
        return refined, self.anchor_head(refined)[:, 0]

    def predict_points(
        self, embedding: Tensor, cells: Tensor, run_indices: Tensor, above_anchor: Tensor, points: Tensor
    ) -> tuple[Tensor]:
        """Return each point's ground logit and compressed height above ground, given `group_points_by_cell`."""
        if not self.settings["point_head"]:
            logit, height = self.anchor_head(embedding).index_select(0, run_indices).unbind(dim=1)
            return (torch.stack([torch.minimum(logit, 50 * (ANCHOR_BAND - above_anchor)), height], dim=1),)
        projected = self.from_cell(torch.cat([embedding, cells], dim=1)).float().add_(self.from_point.bias)
        hidden = projected.index_select(0, run_indices).addmm_(points, self.from_point.weight.T, alpha=2)
        return (self.point_head(hidden),)

    def forward(self, batch: Batch) -> Tensor:
        """Return rows of (ground logit, compressed height, unrefined logit): all crops' points, then their cells."""
        xyz, anchors = batch["points"].cpu().numpy(), batch["anchors"].cpu().numpy()
        embedding, unrefined_logits = self.predict_cells(
            batch["cells"], batch["surface"], batch["context"], int(batch["symmetry_index"])
        )
        embedding, cells = embedding.flatten(0, 2), batch["cells"].flatten(0, 2)

        def gather_inputs(cell_indices: np.ndarray, *arrays: np.ndarray) -> list[Tensor]:
            indices, *tensors = (torch.from_numpy(array).to(cells.device) for array in (cell_indices, *arrays))
            return [embedding.index_select(0, indices), cells.index_select(0, indices), *tensors]

        if self.refinement is not None:
            node_cells, *graph = build_anchor_graph(anchors, unrefined_logits.detach().float().cpu().numpy())
            residual = self.refinement(*gather_inputs(node_cells, *graph))
            uncertain_cells = torch.from_numpy(node_cells[: len(residual)]).to(cells.device)
            embedding = embedding.index_add(0, uncertain_cells, residual)
        cell_outputs = self.anchor_head(embedding)
        logits = cell_outputs[:, 0].detach().float().cpu().numpy().reshape(anchors.shape[:3])
        ground_weights = compute_ground_weights(logits, anchors)
        point_features = np.concatenate(list(map(compute_point_features, xyz, anchors, ground_weights)))
        columns, rows = np.moveaxis(xyz[..., :2].astype(np.intp), 2, 0)
        cell_indices = np.ravel_multi_index((np.arange(len(xyz))[:, None], rows, columns), logits.shape).ravel()
        (point_outputs,) = self.predict_points(*gather_inputs(*group_points_by_cell(cell_indices, point_features)))
        unrefined_logits = torch.cat([point_outputs[:, 0], unrefined_logits.flatten()])
        return torch.column_stack([torch.cat([point_outputs, cell_outputs]), unrefined_logits])

    def compute_loss(self, outputs: Tensor, labels: Tensor, class_fractions: Tensor) -> Tensor:
        """Return weighted binary cross-entropy plus 0.5 x the smooth L1 height loss."""
        ground, weight, height = labels.unbind(dim=1)
        # The unrefined logit is supervised too, because it selects the anchors to refine.
        refined_loss, unrefined_loss = (
            functional.binary_cross_entropy_with_logits(outputs[:, k], ground, reduction="none") for k in (0, 2)
        )
        class_loss = refined_loss.lerp(unrefined_loss, 0.3)
        height_loss = functional.smooth_l1_loss(
            outputs[:, 1], compress_heights(height, torch.sqrt), reduction="none", beta=0.2
        )
        return (weight * (class_loss + 0.5 * height_loss)).sum() / weight.sum().clamp(min=1)

    def compute_correct_mask(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return ((outputs[:, 0] > 0) == (labels[:, 0] > 0))[labels[:, 1] > 0]

    def build_optimizer(self, parameters: Iterator[nn.Parameter]) -> torch.optim.Optimizer:
        return Muon(parameters)

    def list_averaged_steps(self, step_count: int) -> Sequence[int]:
        if not self.settings.get("weight_averaging"):
            return ()
        return range(step_count, step_count // 2, -AVERAGING_INTERVAL)[::-1]

    def get_learning_rate(self, progress: float) -> float:
        """Follow a short warm-up, a plateau and a linear decay to nearly zero."""
        return LEARNING_RATE * min(0.05 + progress / 0.02, 1.0, (1.005 - progress) / 0.7)


def _transform_kernels(layer: nn.Module, symmetry_index: int) -> tuple[Tensor, Tensor]:
    """Return a convolution's kernels under the inverse of one of the square's eight symmetries, and its bias.

    The bits 1, 2 and 4 of `symmetry_index` flip the rows, flip the columns and transpose.
    """
    kernels, bias = cast(tuple[Tensor, Tensor], (layer.weight, layer.bias))
    if not symmetry_index:
        return kernels, bias  # the ONNX exporter rejects a flip of no axes
    if symmetry_index & 4:
        kernels = kernels.mT
    kernels = kernels.flip([axis for axis, bit in ((2, 1), (3, 2)) if symmetry_index & bit])
    return kernels.contiguous(memory_format=torch.channels_last), bias


def _pool_minimum(surface: Tensor) -> Tensor:
    """Return the minimum of each 2 x 2 block, ignoring NaN."""
    minimum = -functional.max_pool2d(torch.where(surface.isnan(), -torch.inf, -surface), 2)
    return torch.where(minimum == torch.inf, torch.nan, minimum)


def _compute_gradients(surface: Tensor, symmetry_index: int) -> Tensor:
    """Return each cell's compressed height above its four neighbours under a symmetry; 0 where either is NaN."""
    padded = functional.pad(surface, (1, 1, 1, 1), value=torch.nan)
    along_x = [padded[..., 1:-1, :-2], padded[..., 1:-1, 2:]][:: -1 if symmetry_index & 2 else 1]
    along_y = [padded[..., :-2, 1:-1], padded[..., 2:, 1:-1]][:: -1 if symmetry_index & 1 else 1]
    neighbours = along_y + along_x if symmetry_index & 4 else along_x + along_y
    differences = torch.cat([surface - neighbour for neighbour in neighbours], dim=1)
    return compress_heights(torch.where(differences.isnan(), 0, differences).clamp_(-500, 500), torch.sqrt)
