"""From what clients sent to a stack of sound rows, and from a result back to their structure."""

import contextlib
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from phalanx import _compute
from phalanx._compute import passes
from phalanx._compute.sources import Dense, Leaves, Shifted, Source, Span, overlaps
from phalanx._core import arrays
from phalanx._core.arrays import FLOAT32, FLOAT64, Array, DType
from phalanx._updates import agreement
from phalanx._updates import tree as trees
from phalanx._updates.agreement import Parts
from phalanx._updates.layout import Slot, TreeLayout, copied, quantised
from phalanx._updates.running_statistics import VARIANCES
from phalanx._updates.screening import FirstRead, Received, sound_rows
from phalanx._updates.stack import Stack, as_matrix
from phalanx._updates.tree import BadUpdateError, Path, label
from phalanx.errors import PhalanxError, TooFewUpdatesError, printable

MAX_CLIENTS = 1_000_000


class NotFiniteError(PhalanxError):
    """A result does not fit its dtype."""


class AmbiguousUpdatesError(PhalanxError):
    """The updates can be read in two ways, and the caller has not said which."""


class AbsentError(BadUpdateError):
    """It stands for the update of a client that sent none."""


class Intake(Received):
    """One round's updates. `stack` holds those that passed every check, in the order of their
    ids, as differences from `base` if there is one."""

    layout: TreeLayout
    base: Source | None = None
    measurements: Mapping[str, Any] = MappingProxyType({})
    """What `restore` found."""

    def __init__(
        self,
        updates: Any,
        base: Any = None,
        device: object = None,
        f: int | None = None,
        reference: Any = None,
    ) -> None:
        self.f = f or 0
        self.own: dict[str, dict[Path, Array]] = {}
        """The leaves of the base and the reference, by those names."""
        self.rejected: dict[Hashable, str] = {}
        self.positional = not isinstance(updates, Mapping)
        self.pieces: dict[Hashable, dict[Path, Array]] = {}
        self.matrix: Array = None
        self.based = base is not None
        if (
            isinstance(updates, Stack | np.ndarray)
            or arrays.is_tensor(updates)
            or arrays.is_jax(updates)
        ):
            source = self._read_matrix(updates, base, device)
        else:
            source = self._read_trees(updates, base, reference, device)
        if not source.d:
            raise PhalanxError("The updates hold no numbers.")
        if base is not None:
            self.base = self.trusted(base, "base")
            source = Shifted(source, self.base, -1.0)
        self._in_order()
        self.columns = self.layout
        """What names the columns. A stack that is given as the updates keeps its own layers."""
        if isinstance(updates, Stack) and updates._layout is not None:
            self.columns = updates._layout
        kept = [k for k in self.ids if k not in self.rejected] if self.rejected else list(self.ids)
        self.stack = Stack._over(source, kept, self.columns)

    def screen(self, first: FirstRead = None, explain: bool = False) -> None:
        """Reject the rows that are not finite."""
        sound, bad = sound_rows(self.stack, first, explain)
        for key in bad:
            pieces = self.pieces[key] if self.matrix is None else {(): self.matrix[key]}
            self.rejected[key] = _fault(pieces)
        self._keep(sound)

    def reject(self, reasons: Mapping[Hashable, str]) -> None:
        """Reject clients for faults that lie beside their updates."""
        if reasons:
            self.rejected |= {**reasons, **self.rejected}
            self._keep(self.stack.take([key not in reasons for key in self.stack.ids or ()]))

    def _keep(self, sound: Stack) -> None:
        self.stack = sound
        self._in_order()
        if len(self.rejected) == len(self.ids):
            raise self._nothing_left()

    def _in_order(self) -> None:
        if self.rejected:
            self.rejected = {key: self.rejected[key] for key in self.ids if key in self.rejected}

    def trusted(self, tree: Any, what: str) -> Source:
        """One row from the server's own model or update, where a fault is the caller's."""
        try:
            pieces = self.layout.conform(trees.take_apart(tree)[0])
        except BadUpdateError as error:
            raise PhalanxError(f"The {what} does not match the updates: {error}.") from None
        source = self._leaves([pieces])
        self.own[what] = pieces
        if not np.isfinite(passes.squares(source)[0]):
            raise PhalanxError(f"The {what} is not usable: {_fault(pieces)}.")
        return source

    def restore(self, row: Source, saturate: bool, trust: str) -> Any:
        """A result in the structure, dtypes and device of one update."""
        layout, spans = self.layout, row.spans(1.0 if self.matrix is not None else 0.0)
        if self.matrix is not None and (vector := self._plain_result(row, spans)) is not None:
            return vector
        home = _compute.select(layout.device and arrays.holder(layout.device, layout.dtype))
        outputs = [home.empty((s.size,), self.result_dtype(s)) for s in layout.vector_slots]

        def fill(span: Span) -> None:
            for k, first, values in self.result_pieces(row.read(*span)[0], span, saturate):
                outputs[k][first : first + len(values)] = arrays.place(values, home.device)

        row.backend.map(fill, spans)
        values = {
            slot.path: output for slot, output in zip(layout.vector_slots, outputs, strict=True)
        }
        return layout.assemble(values | self.buffers(trust))

    def _plain_result(self, row: Source, spans: list[Span]) -> Any:
        """The short way for one vector on the host. None if it needs more than its type changed."""
        slot = self.layout.vector_slots[0]
        backend = self.backend
        if self.base is not None or backend.device is not None:
            return None
        out = np.empty(row.d, self.result_dtype(slot))

        def fill(span: Span) -> bool:
            return backend.narrow_into(row.read(*span)[0], out[span[0] : span[1]])

        if not (fill(spans[0]) if len(spans) == 1 else all(backend.map(fill, spans))):
            return None
        return out if slot.kind == "array" else trees.as_kind(out, slot.kind)

    def result_dtype(self, slot: Slot) -> DType:
        return FLOAT64 if self.layout.is_integral else slot.dtype

    def result_pieces(
        self, block: Array, span: Span, saturate: bool
    ) -> list[tuple[int, int, Array]]:
        """One block of a result, as (leaf, first position in it, values in the leaf's dtype)."""
        starts, pieces = self.layout.starts, []
        if self.base is not None:
            block = block + self.base.read(*span)[0]
        for k, first, end in overlaps(starts, *span):
            slot = self.layout.vector_slots[k]
            exact = block[starts[k] + first - span[0] : starts[k] + end - span[0]]
            if slot.path and str(slot.path[-1]).endswith(VARIANCES) and self._is_variance(slot):
                exact = exact.clip(min=0)
            dtype = self.result_dtype(slot)
            values = self.backend.empty((end - first,), dtype)
            if not self.backend.narrow_into(exact, values):
                if bool((exact != exact).any()) or not (saturate and arrays.all_finite(exact)):
                    raise NotFiniteError(
                        f"The result is not finite in {dtype}, the dtype of {label(slot.path)}: it "
                        "overflows, or the rule gave NaN. For a sum, send a wider dtype."
                    )
                limit = arrays.largest(dtype)
                values = arrays.cast(exact.clip(-limit, limit), dtype)
            pieces.append((k, first, arrays.cast(values, dtype)))
        return pieces

    def buffers(self, trust: str) -> dict[Path, Array]:
        """The result's values for the leaves that are no part of the stack.

        Integer and boolean leaves: the lower median of the accepted clients' values. Where the
        rule's `trust` is in the server, or f of them may be half, they are the server's own.
        """
        rows = (
            [self.pieces[key] for key in self.stack.ids or ()] if self.layout.buffer_slots else []
        )
        outnumbered = 2 * (self.f - len(self.rejected)) >= len(rows)
        if self.own and (trust == "server" or (trust == "majority" and outnumbered)):
            rows = [self.own.get("reference") or self.own["base"]]
        medians = {}
        for slot in self.layout.buffer_slots:
            if slot.path in self.layout.constants:
                medians[slot.path] = copied(self.layout.buffer_values[slot.path][:])
                continue
            values = [arrays.to_host(row[slot.path][:]) for row in rows]
            medians[slot.path] = np.sort(values, axis=0)[(len(rows) - 1) // 2].copy()
            alike = (np.array_equal(value, medians[slot.path]) for value in values)
            if quantised(slot) and 2 * sum(alike) <= len(rows):
                raise PhalanxError(
                    f"{label(slot.path)} holds quantised weights ({slot.dtype}), which cannot be "
                    "merged without their scales. Dequantise the models, merge, and quantise again."
                )
        return medians

    def _is_variance(self, slot: Slot) -> bool:
        """Without a base, the updates may be changes of a variance, which can be negative."""
        if self.base is not None:
            return True
        kept = self.stack.ids or ()
        return 2 * sum(bool((self.pieces[k][slot.path][:] >= 0).all()) for k in kept) > len(kept)

    def _read_matrix(self, updates: Any, base: Any, device: object) -> Source:
        """Take an n × d array as the updates, whose ids are their row numbers."""
        matrix, kind = updates, "array"
        if isinstance(updates, Stack):
            matrix = as_matrix(updates)
        elif arrays.is_jax(updates):
            matrix, kind = np.asarray(updates), "jax"
        elif isinstance(updates, np.ndarray) and type(updates) is not np.ndarray:
            matrix = trees.take_apart(updates)[0][()].array if updates.dtype != object else updates
        if len(matrix.shape) != 2 or not arrays.is_numeric(arrays.dtype_of(matrix)):
            raise PhalanxError(
                f"An array of updates must be n × d real numbers, but this is {matrix.dtype} of "
                f"shape {tuple(matrix.shape)}. To take each item as one update, pass list(updates)."
            )
        self.ids: Sequence[Hashable] = range(_count(matrix.shape[0]))
        home = arrays.device_of(matrix)
        self.matrix = matrix if home is None else arrays.detached(matrix)
        self.layout = _row_layout(matrix.shape[1], arrays.dtype_of(matrix), home or kind)
        self.backend = _compute.select(device or home)
        return Dense(self.matrix, self.backend)

    def _read_trees(self, updates: Any, base: Any, reference: Any, device: object) -> Source:
        """Take nested updates apart, and reject those that do not fit the expected layout."""
        if isinstance(updates, str | bytes) or not isinstance(updates, Iterable):
            raise PhalanxError(
                "updates must be an n × d array, a sequence of updates, or a mapping from client "
                f"id to update, not {type(updates).__name__}."
            )
        by_id = updates if isinstance(updates, Mapping) else dict(enumerate(updates))
        _count(len(by_id))
        self.ids = sorted(by_id, key=trees.order)
        parts: dict[Hashable, Parts] = {}
        for key in self.ids:
            with self._blaming(key):
                if isinstance(by_id[key], BadUpdateError):  # A reader has found its fault already.
                    raise by_id[key]
                parts[key] = trees.take_apart(by_id[key])
        if not parts:
            raise self._nothing_left()
        self.layout = self._expected(list(parts.values()), base, reference)
        for key, (leaves, _) in parts.items():
            with self._blaming(key):
                self.pieces[key] = self.layout.conform(leaves)
        if not self.pieces:
            raise self._nothing_left()
        self.backend = _compute.select(device or self.layout.device)
        return self._leaves(list(self.pieces.values()))

    def _expected(self, clients: list[Parts], base: Any, reference: Any) -> TreeLayout:
        reference_parts = None if reference is None else _server_parts(reference, "reference")
        if base is not None:
            return agreement.from_base(_server_parts(base, "base"), clients, reference_parts)
        f = max(self.f - len(self.rejected), 0)
        if (layout := agreement.from_clients(clients, f, reference_parts)) is None:
            raise TooFewUpdatesError(
                f"No more than f = {self.f} of the updates share their names and shapes, so the "
                "clients cannot say what the model is. Give it as base.",
                self.rejected,
            )
        return layout

    def _leaves(self, rows: Sequence[Mapping[Path, Array]]) -> Source:
        paths = [slot.path for slot in self.layout.vector_slots]
        dtype = FLOAT32 if self.backend.wide == FLOAT32 else self.layout.dtype
        return Leaves([[row[path] for path in paths] for row in rows], dtype, self.backend)

    @contextlib.contextmanager
    def _blaming(self, key: Hashable) -> Any:
        try:
            yield
        except BadUpdateError as error:
            self.rejected[key] = str(error)
            self.absent += isinstance(error, AbsentError)
        except PhalanxError:
            raise
        except Exception as error:  # A client's own container or array type can raise anything.
            self.rejected[key] = f"the update cannot be read ({printable(repr(error), 120)})"

    def _nothing_left(self) -> TooFewUpdatesError:
        return TooFewUpdatesError(
            f"Too few updates are left: all {len(self.ids)} were rejected "
            f"({summarise(self.rejected)})."
            + (" The base sets the structure that is expected." if self.based else ""),
            self.rejected,
        )


def _server_parts(tree: Any, what: str) -> Parts:
    try:
        return trees.take_apart(tree)
    except BadUpdateError as error:
        raise PhalanxError(f"The {what} is not usable: {error}.") from None


def summarise(rejected: Mapping[Hashable, str]) -> str:
    shown = [f"client {key!r}: {reason}" for key, reason in list(rejected.items())[:3]]
    return "; ".join(shown) + ("; ..." if len(rejected) > 3 else "")


@functools.lru_cache(maxsize=64)
def _row_layout(size: int, dtype: DType, kind: str) -> TreeLayout:
    return TreeLayout([Slot((), (size,), dtype, kind)], None, {}, {})


def _count(n: int) -> int:
    if not n:
        raise TooFewUpdatesError("There are no updates.")
    if n > MAX_CLIENTS:
        raise PhalanxError(f"{n:,} updates pass the limit of {MAX_CLIENTS:,} in one round.")
    return n


def _fault(pieces: Mapping[Path, Array]) -> str:
    """Why a row's squared norm is not finite."""
    for path in sorted(pieces, key=label):
        for values in trees.stretches(pieces[path]):
            if not arrays.all_finite(values):
                return f"{label(path)} holds {'NaN' if (values != values).any() else 'infinity'}"
    return "the update is so large that its squared norm overflows"
