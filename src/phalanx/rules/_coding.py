"""Stages that stand for compression on the way to the server."""

import functools
from dataclasses import replace

import numpy as np
from pydantic import Field

from phalanx._compute import passes
from phalanx._compute.base import Backend
from phalanx._compute.sources import Dense, Mapped, Source
from phalanx._core import seeds
from phalanx._core.arrays import Array, Floats
from phalanx._updates.stack import Stack
from phalanx.rules._base import Round, Stage, State, Step, Unconditional, client_keys

_RADIX = 32


@functools.cache
def _hadamard_matrix(size: int) -> Floats:
    parity = np.bitwise_count(np.arange(size) & np.arange(size)[:, None]) % 2
    return np.asarray((1.0 - 2.0 * parity) / np.sqrt(size))


def _transform(rows: Array, backend: Backend) -> Array:
    """The orthonormal Walsh-Hadamard transform, as a Kronecker product of small ones."""
    n, size = rows.shape
    done = min(_RADIX, size)
    rows = rows.reshape(-1, done) @ backend.asarray(_hadamard_matrix(done))
    while done < size:
        radix = min(_RADIX, size // done)
        rows = backend.asarray(_hadamard_matrix(radix)) @ rows.reshape(-1, radix, done)
        done *= radix
    return rows.reshape(n, size)


class Hadamard(Unconditional, Stage, name="hadamard"):
    """Rotate all updates by the same randomised Hadamard transform, new each round, and rotate the
    result back (Suresh et al., 2017). Distances stay; coordinate rules and `quantize` see values
    of even size. Updates are padded to a power of two, and held whole in memory.

    >>> phalanx.aggregate(np.array([[1.0, 0, 0], [3.0, 0, 0]]), "hadamard+mean").value.round(9) + 0
    array([2., 0., 0.])
    """

    def _memory(self, n: int, d: int) -> int:
        return 8 * (n + 8) << (d - 1).bit_length()

    def _signs(self, round: Round) -> Floats:
        return 1.0 - 2.0 * round.rng().integers(2, size=round._size)

    def _rotated(self, source: Source, round: Round) -> Source:
        backend = source.backend
        rows = backend.empty((source.n, 1 << (source.d - 1).bit_length()), backend.wide)
        signs = backend.asarray(self._signs(round))

        def rotate(i: int) -> None:  # Row by row, so that the transform's copies stay small.
            rows[i, : source.d] = passes.collect(source.take(np.array([i])))[0] * signs
            rows[i, source.d :] = 0
            rows[i] = _transform(rows[i : i + 1], backend)[0]

        backend.map(rotate, range(source.n))
        return Dense(rows, backend)

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        return Step(stack._derive(self._rotated(stack._source, round), stack.ids, lambda s: s))

    def _forward(self, round: Round) -> Round:
        base, reference = (s and self._rotated(s, round) for s in (round._base, round._reference))
        return replace(round, _base=base, _reference=reference)

    def _finish(self, row: Stack, state: State | None, round: Round) -> Step:
        backend = row._backend
        back = _transform(row.values(), backend)[:, : round._size] * backend.asarray(
            self._signs(round)
        )
        return Step(row._derive(Dense(back, backend), None, lambda s: s))


class Quantize(Unconditional, Stage, name="quantize"):
    """Round each update at random, without bias, to 2^`bits` levels between its least and greatest
    value (Suresh et al., 2017).

    >>> phalanx.aggregate(np.array([[0.0, 2.0, 3.0]]), "quantize(bits=2)+mean").value
    array([0., 2., 3.])
    """

    bits: int = Field(default=8, ge=1, le=32)
    _streams = True

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        backend, levels = stack._backend, 2**self.bits - 1
        low, high = passes.row_ranges(stack._source)
        least, step = (backend.asarray(part)[:, None] for part in (low, (high - low) / levels))
        keys = [round._key(key) for key in client_keys(stack) or range(len(stack))]

        def rounded(values: Array, lo: int, hi: int) -> Array:
            draws = backend.asarray(np.array([seeds.uniform_span(seed, lo, hi) for seed in keys]))
            level = backend.xp.floor((values - least) / (step + (step == 0)) + draws)
            return least + level.clip(0, levels) * step

        return Step(
            stack._derive(Mapped(stack._source, len(stack), rounded), stack.ids, lambda s: s)
        )
