"""The training loop, samplers, whole-cloud inference and checkpoints. No module here imports a network."""
