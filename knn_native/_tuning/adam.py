"""The Adam optimiser, with a learning rate that falls linearly."""

import numpy as np

from knn_native._types import Floats


class Adam:
    def __init__(self, rate: float, step_count: int, decay: float, damping: float, weights: slice) -> None:
        """The rate falls by the fraction `decay` over `step_count` steps.

        `damping` times the mean squared gradient of the feature weights, at `weights`, is added to every parameter's,
        so that one with a small gradient takes small steps.
        """
        self.rate = rate
        self.step_count = step_count
        self.decay = decay
        self.damping = damping
        self.weights = weights
        self.step_index = 0
        self.mean: Floats | float = 0.0
        self.square: Floats | float = 0.0
        self.mean_mass = self.square_mass = 0.0

    def compute_step(self, gradient: Floats) -> Floats:
        """Return the change to add to the parameters."""
        self.step_index += 1
        self.mean = 0.8 * self.mean + 0.2 * gradient
        self.mean_mass = 0.8 * self.mean_mass + 0.2
        self.square = 0.95 * self.square + 0.05 * gradient * gradient
        self.square_mass = 0.95 * self.square_mass + 0.05
        square = np.asarray(self.square / self.square_mass)
        square += self.damping * square[self.weights].mean()
        rate = self.rate * (1 - self.decay * self.step_index / self.step_count)
        return np.asarray(-rate * self.mean / self.mean_mass / np.sqrt(square + 1e-300))
