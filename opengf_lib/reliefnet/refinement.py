"""Graph refinement: message passing from the neighbours of the U-Net's uncertain anchors."""

import torch
from torch import Tensor, nn

from opengf_lib.reliefnet.anchor_graph import EDGE_FEATURES, NEIGHBOUR_RANKS, NODE_FEATURES
from opengf_lib.reliefnet.features import CELL_FEATURES

LAYER_COUNT = 3


class GraphRefinement(nn.Module):
    """Predicts a residual for the embedding of each uncertain anchor. The residual is initialised to zero."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = 2 * channels
        self.input_projection = nn.Linear(channels + len(CELL_FEATURES) + NODE_FEATURES, hidden)
        self.layers = nn.ModuleList(_MessagePassingLayer(hidden, channels) for _ in range(LAYER_COUNT))
        self.output_projection = nn.Linear(hidden, channels, bias=False)
        nn.init.zeros_(self.output_projection.weight)

    def forward(self, embedding: Tensor, cells: Tensor, senders: Tensor, nodes: Tensor, edges: Tensor) -> Tensor:
        """Return the residuals. `embedding` and `cells` have one row per node of `build_anchor_graph`."""
        hidden = self.input_projection(torch.cat([embedding / 2, cells, nodes], dim=1))
        uncertain, confident = hidden[: edges.shape[1]], hidden[edges.shape[1] :]
        for layer in self.layers:
            uncertain = layer(uncertain, confident, senders, edges)
        return self.output_projection(uncertain.relu()).to(embedding.dtype)


class _MessagePassingLayer(nn.Module):
    def __init__(self, hidden: int, message_size: int) -> None:
        super().__init__()
        self.sender = nn.Linear(hidden, message_size, bias=False)
        self.receiver = nn.Linear(hidden, message_size)
        self.edge = nn.Linear(EDGE_FEATURES, message_size, bias=False)
        self.update = nn.Sequential(
            nn.Linear(hidden + 2 * message_size, 2 * hidden), nn.ReLU(True), nn.Linear(2 * hidden, hidden)
        )

    def forward(self, uncertain: Tensor, confident: Tensor, senders: Tensor, edges: Tensor) -> Tensor:
        messages = self.sender(torch.cat([uncertain, confident])).index_select(0, senders)
        messages = messages.addmm(edges.flatten(0, 1), self.edge.weight.T)
        messages = messages.view(2, len(NEIGHBOUR_RANKS) // 2, edges.shape[1], self.edge.out_features)
        near, far = (messages + self.receiver(uncertain)).relu_().mean(dim=1).unbind()
        return uncertain + self.update(torch.cat([uncertain, near, far], dim=1))
