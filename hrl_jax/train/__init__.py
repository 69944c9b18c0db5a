"""The training step, its loop, the run folder, and the models that are fitted on the spot."""
