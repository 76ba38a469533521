"""The base classes, layers and CPU kernels of the networks, and the point networks, one per module."""
