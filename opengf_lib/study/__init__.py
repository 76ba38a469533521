"""What the notebooks call (evaluation, training, outputs), and the papermill runner that executes them."""
