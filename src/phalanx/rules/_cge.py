"""Comparative gradient elimination."""

from phalanx import Stack
from phalanx.rules import Rule, Selection


class CGE(Rule, name="cge"):
    """Average the n - f updates of smallest norm (Gupta, Liu and Vaidya, 2021).

    >>> phalanx.aggregate(np.array([[1.0], [3.0], [90.0]]), "cge", f=1).value
    array([2.])
    """

    promise = "bounded shift"

    def select(self, stack: Stack, f: int) -> Selection:
        return Selection.lowest(stack.norms(), keep=len(stack) - f)
