"""A reference PointNet without fused layers: the global feature is concatenated to every point."""

import torch
from torch import nn

from opengf_lib.models.layers import PooledLayer, SharedLayer
from opengf_lib.models.pointnet import PointNet


def apply_layers(layers, features):
    for layer in layers:
        if isinstance(layer, SharedLayer):
            features = layer.norm(layer.linear(features.flatten(0, -2))).relu().unflatten(0, features.shape[:-1])
            features = features.max(dim=1).values if isinstance(layer, PooledLayer) else features
        else:
            features = layer(features)
    return features


def predict_transform(net, features):
    return net.matrix(apply_layers(net.layers, features)).view(-1, net.size, net.size)


class ReferencePointNet(PointNet):
    def forward(self, batch):
        xyz, attributes = batch["points"][..., :3], batch["points"][..., 3:]
        local = apply_layers(
            self.local_mlp, torch.cat([xyz @ predict_transform(self.input_transform, xyz), attributes], dim=2)
        )
        self.alignment = predict_transform(self.feature_transform, local)
        local = local @ self.alignment
        global_features = apply_layers(self.global_mlp, local)[:, None].expand(-1, local.shape[1], -1)
        return apply_layers([self.fusion, *self.head], torch.cat([local, global_features], dim=2)).flatten(0, 1)

    def compute_loss(self, logits, labels, class_fractions):
        eye = torch.eye(self.alignment.shape[1])
        penalty = sum(torch.linalg.matrix_norm(matrix @ matrix.T - eye) ** 2 for matrix in self.alignment) / 2
        return nn.functional.cross_entropy(logits, labels) + 0.001 * penalty
