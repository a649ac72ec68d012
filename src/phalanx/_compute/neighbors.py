"""Which rows lie nearest which, decided as direct float64 differences would decide it.

Distances between float32 rows are first worked out in float32, with a proven relative error. Only
those on which a decision then hangs are worked out again.
"""

import numpy as np
from numpy.typing import NDArray

from phalanx._compute import passes
from phalanx._compute.sources import Source
from phalanx._core.arrays import Floats, Indices

_LARGEST = float(np.finfo(np.float64).max)
_FEWEST_TERMS = 1 << 21
"""With less work than this, estimates save less than it costs to check them."""
_UNDERFLOW = 2.0**-90
"""Under d times this, what a float32 sum of squares loses to underflow is no longer negligible."""
_LISTED_COST = 4
"""How many times more a pair costs alone than among all."""


def estimable(source: Source) -> bool:
    plenty = source.n > 1 and source.n**2 * source.d >= _FEWEST_TERMS
    return plenty and source.backend.rough_error > 0 and source.unshifted.narrow


class Neighbors:
    """Distances between rows, estimated first and made exact where a decision hangs on them.

    Every entry of `matrix` is a squared distance, within a factor `1 ± error`.
    """

    def __init__(self, source: Source, matrix: Floats, rough: bool) -> None:
        self.source, self.matrix = source, matrix
        self.error = source.backend.rough_error * rough
        if rough:
            self.originals = np.arange(source.n)
            """For each row, the first that equals it."""
            self._mend()
        elif matrix.trace():  # Rows that are not finite are the furthest from all.
            np.fill_diagonal(np.fmin(matrix, np.inf, out=matrix), 0.0)

    def nearest(self, count: int) -> Indices:
        """Each row's `count` nearest in the order of their positions. Ties go to the lowest."""
        n = len(self.matrix)
        if count == n:
            return np.tile(np.arange(n), (n, 1))
        last, first = self._border(count)
        if self.error and (first <= last * self._margin).any():
            band = (self.matrix * self._margin >= first) & (self.matrix <= last * self._margin)
            one = self.originals[band.argmax(axis=1)][:, None]
            band[~(band & (self.originals != one)).any(axis=1)] = False  # Copies tie exactly.
            if self._settle(band):
                last, first = self._border(count)
        inside = self.matrix <= last
        if len(rows := np.flatnonzero(last == first)):
            tied = self.matrix[rows] == last[rows]
            tied[np.arange(len(rows)), rows] = False  # A row is the first of its own ties.
            sure = inside[rows] & ~tied
            room = count - sure.sum(axis=1, keepdims=True)
            inside[rows] = sure | (tied & (tied.cumsum(axis=1) <= room))
        return np.flatnonzero(inside).reshape(n, count) - np.arange(0, n * n, n)[:, None]

    def sums(self, count: int, settled: int) -> Floats:
        """Each row's sum over its `count` nearest others. The `settled` lowest are in order."""
        scores = krum_scores(self.matrix, count)
        if not self.error or not settled:
            return scores
        order = scores.argsort(kind="stable")
        order = order[self.originals[order] == order]
        ranked = scores[order]
        bar = np.sort(scores)[min(settled, len(scores)) - 1] * self._margin
        close = (ranked[1:] <= ranked[:-1] * self._margin) & (ranked[:-1] <= bar)
        if not close.any():
            return scores
        doubted = np.zeros(self.matrix.shape, bool)
        doubted[order[1:][close]] = doubted[order[:-1][close]] = True
        self._settle(doubted)
        return krum_scores(self.matrix, count)

    @property
    def _margin(self) -> float:
        """Estimates that differ by more than this factor are in their true order."""
        return 1 + 3 * self.error

    def _border(
        self,
        count: int,
    ) -> list[Floats]:
        """As columns: the distance of the last row that is among the nearest, and of the next."""
        ordered = np.sort(self.matrix, axis=1)
        return [ordered[:, count - 1 : count].copy(), ordered[:, count : count + 1].copy()]

    def _mend(self) -> None:
        """Find the copies, and settle what has left the range of float32."""
        matrix, n = self.matrix, len(self.matrix)
        lost = matrix < self.source.d * _UNDERFLOW
        if np.count_nonzero(lost) == n and matrix.max() < np.inf:
            return
        first = (matrix == 0).argmax(axis=1)
        rows = np.flatnonzero(first != self.originals)
        if len(rows):
            rows = rows[passes.listed_pairs(self.source, np.c_[rows, first[rows]]) == 0]
            self.originals[rows] = first[rows]
        self._settle(lost | np.isinf(matrix))

    def _settle(self, wanted: NDArray[np.bool_]) -> bool:
        """Make these entries exact. Returns whether there was anything to do."""
        n = len(self.matrix)
        originals = self.originals
        pairs = np.sort(originals[np.array(np.divmod(np.flatnonzero(wanted), n))], axis=0)
        low, high = np.divmod(np.unique((pairs[0] * n + pairs[1])[pairs[0] != pairs[1]]), n)
        if not len(low):
            return False
        if len(low) * _LISTED_COST > n * n // 2:
            self.matrix = passes.pairs(self.source)
            self.error = 0.0
            return True
        exact = passes.listed_pairs(self.source, np.c_[low, high])
        self.matrix[low, high] = self.matrix[high, low] = exact
        copies = np.flatnonzero(originals != np.arange(n))
        self.matrix[copies] = self.matrix[originals[copies]]
        self.matrix[:, copies] = self.matrix[:, originals[copies]]
        return True


def krum_scores(distances: Floats, neighbors: int) -> Floats:
    """From n × n distances, each row's sum over its nearest others. Its own, 0, sorts first."""
    nearest = np.minimum(distances, _LARGEST / len(distances))  # Or the sum would overflow.
    nearest.sort(axis=1)
    return np.asarray(np.add.reduce(nearest[:, 1 : neighbors + 1], axis=1))
