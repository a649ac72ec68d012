"""The direction in which rows vary most, from their Gram matrix."""

import numpy as np

from phalanx._core.arrays import Floats


def top_direction(gram: Floats, weights: Floats) -> tuple[float, Floats]:
    """The top eigenvalue of the rows' weighted covariance, and their centred coordinates along its
    eigenvector, up to one factor. `gram` may be around any centre; `weights` sum to 1."""
    scale = gram.diagonal().max() or 1.0
    centred = gram / scale
    centred = centred - weights @ centred
    centred -= (centred @ weights)[:, None]
    roots = np.sqrt(weights)
    values, vectors = np.linalg.eigh(centred * roots * roots[:, None])
    return float(values[-1]) * float(scale), centred @ (roots * vectors[:, -1])
