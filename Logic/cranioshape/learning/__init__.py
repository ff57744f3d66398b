"""The training loop, its optimiser, and random sampling for the simulators."""
