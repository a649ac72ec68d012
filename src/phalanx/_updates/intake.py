"""From what clients sent to a stack of sound rows, and from a result back to their structure."""

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from phalanx import _compute
from phalanx._compute import passes
from phalanx._compute.sources import Dense, Leaves, Shifted, Source, Span, overlaps
from phalanx._core import arrays
from phalanx._core.arrays import FLOAT32, FLOAT64, Array, DType
from phalanx._updates import tree as trees
from phalanx._updates.layout import Layout, Slot, copied, find_ties, same_values
from phalanx._updates.stack import Stack, as_matrix
from phalanx._updates.tree import BadUpdateError, Leaf, Node, Path, label
from phalanx.errors import PhalanxError, TooFewUpdatesError

T = TypeVar("T", bound=Hashable)
Parts = tuple[dict[Path, Leaf], Node | None]
MAX_CLIENTS = 1_000_000
_VARIANCES = ("running_var", "moving_variance")
_SCAN = 1 << 20


class NotFiniteError(PhalanxError):
    """A result does not fit its dtype."""


class Intake:
    """One round's updates. `stack` holds those that passed every check, in the order of their
    ids, as differences from `base` if there is one."""

    layout: Layout
    stack: Stack
    base: Source | None = None

    def __init__(self, updates: Any, base: Any = None, device: object = None) -> None:
        self.rejected: dict[Hashable, str] = {}
        self.positional = not isinstance(updates, Mapping)
        self.pieces: dict[Hashable, dict[Path, Array]] = {}
        self.matrix: Array = None
        self.based = base is not None
        if isinstance(updates, Stack | np.ndarray) or arrays.is_tensor(updates):
            source = self._read_matrix(updates, base, device)
        else:
            source = self._read_trees(updates, base, device)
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
        kept = [key for key in self.ids if key not in self.rejected]
        self.stack = Stack._over(source, kept, self.columns)

    def screen(self) -> None:
        """Reject the rows that are not finite. It costs one read, which also gives their norms."""
        self.stack, bad = sound_rows(self.stack)
        if not bad:
            return
        for key in bad:
            pieces = self.pieces[key] if self.matrix is None else {(): self.matrix[key]}
            self.rejected[key] = _fault(pieces)
        self._in_order()
        if len(self.rejected) == len(self.ids):
            raise self._nothing_left()

    def _in_order(self) -> None:
        if self.rejected:
            self.rejected = {key: self.rejected[key] for key in self.ids if key in self.rejected}

    def trusted(self, tree: Any, what: str) -> Source:
        """One row from the server's own model or update, where a fault is the caller's."""
        try:
            pieces = self.layout._conform(trees.take_apart(tree)[0])
        except BadUpdateError as error:
            raise PhalanxError(f"The {what} does not match the updates: {error}.") from None
        source = self._leaves([pieces])
        if not np.isfinite(passes.squares(source)[0]):
            raise PhalanxError(f"The {what} is not usable: {_fault(pieces)}.")
        return source

    def restore(self, row: Source, saturate: bool) -> Any:
        """A result in the structure, dtypes and device of one update."""
        layout, spans = self.layout, row.spans()
        if self.matrix is not None and len(spans) == 1:
            values = self.result_pieces(row.read(*spans[0])[0], spans[0], saturate)[0][2]
            return trees.as_kind(copied(values), layout._vector[0].kind)
        home = _compute.select(layout._device and arrays.holder(layout._device, layout._dtype))
        outputs = [home.empty((s.size,), self.result_dtype(s)) for s in layout._vector]

        def fill(span: Span) -> None:
            for k, first, values in self.result_pieces(row.read(*span)[0], span, saturate):
                outputs[k][first : first + len(values)] = arrays.place(values, home.device)

        row.backend.map(fill, spans)
        values = {slot.path: output for slot, output in zip(layout._vector, outputs, strict=True)}
        return layout._assemble(values | self.buffers())

    def result_dtype(self, slot: Slot) -> DType:
        return FLOAT64 if self.layout._integral else slot.dtype

    def result_pieces(
        self, block: Array, span: Span, saturate: bool
    ) -> list[tuple[int, int, Array]]:
        """One block of a result, as (leaf, first position in it, values in the leaf's dtype)."""
        starts, pieces = self.layout._starts, []
        if self.base is not None:
            block = block + self.base.read(*span)[0]
        for k, first, end in overlaps(starts, *span):
            slot = self.layout._vector[k]
            exact = block[starts[k] + first - span[0] : starts[k] + end - span[0]]
            if slot.path and str(slot.path[-1]).endswith(_VARIANCES) and self._is_variance(slot):
                exact = exact.clip(min=0)
            dtype = self.result_dtype(slot)
            values, finite = self.backend.narrowed(exact, dtype)
            if not finite:
                if bool((exact != exact).any()) or not (saturate and arrays.all_finite(exact)):
                    raise NotFiniteError(
                        f"The result is not finite in {dtype}, the dtype of {label(slot.path)}: it "
                        "overflows, or the rule gave NaN. For a sum, send a wider dtype."
                    )
                limit = arrays.largest(dtype)
                values = arrays.cast(exact.clip(-limit, limit), dtype)
            pieces.append((k, first, values))
        return pieces

    def buffers(self) -> dict[Path, Array]:
        """Integer and boolean leaves: the lower median of the accepted clients' values."""
        medians = {}
        for slot in self.layout._buffers:
            rows = [arrays.to_host(self.pieces[key][slot.path][:]) for key in self.stack.ids or ()]
            medians[slot.path] = np.sort(rows, axis=0)[(len(rows) - 1) // 2].copy()
        return medians

    def _is_variance(self, slot: Slot) -> bool:
        """Without a base, the updates may be changes of a variance, which can be negative."""
        if self.base is not None:
            return True
        kept = self.stack.ids or ()
        return 2 * sum(bool((self.pieces[k][slot.path][:] >= 0).all()) for k in kept) > len(kept)

    def _read_matrix(self, updates: Any, base: Any, device: object) -> Source:
        matrix = updates
        if isinstance(updates, Stack):
            matrix = as_matrix(updates)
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
        self.layout = _row_layout(matrix.shape[1], arrays.dtype_of(matrix), home or "array")
        self.backend = _compute.select(device or home)
        return Dense(self.matrix, self.backend)

    def _read_trees(self, updates: Any, base: Any, device: object) -> Source:
        if isinstance(updates, str | bytes) or not isinstance(updates, Iterable):
            raise PhalanxError(
                "updates must be an n × d array, a sequence of updates, or a mapping from client "
                f"id to update, not {type(updates).__name__}."
            )
        given = updates if isinstance(updates, Mapping) else dict(enumerate(updates))
        _count(len(given))
        self.ids = sorted(given, key=trees.order)
        parts: dict[Hashable, Parts] = {}
        for key in self.ids:
            with self._blaming(key):
                if isinstance(given[key], BadUpdateError):  # A reader has found its fault already.
                    raise given[key]
                parts[key] = trees.take_apart(given[key])
        if not parts:
            raise self._nothing_left()
        self.layout = _expected(list(parts.values()), base)
        for key, (leaves, _) in parts.items():
            with self._blaming(key):
                self.pieces[key] = self.layout._conform(leaves)
        if not self.pieces:
            raise self._nothing_left()
        self.backend = _compute.select(device or self.layout._device)
        return self._leaves(list(self.pieces.values()))

    def _leaves(self, rows: Sequence[Mapping[Path, Array]]) -> Source:
        paths = [slot.path for slot in self.layout._vector]
        dtype = FLOAT32 if self.backend.wide == FLOAT32 else self.layout._dtype
        return Leaves([[row[path] for path in paths] for row in rows], dtype, self.backend)

    @contextlib.contextmanager
    def _blaming(self, key: Hashable) -> Any:
        try:
            yield
        except BadUpdateError as error:
            self.rejected[key] = str(error)

    def _nothing_left(self) -> TooFewUpdatesError:
        return TooFewUpdatesError(
            f"Too few updates are left: all {len(self.ids)} were rejected "
            f"({summarise(self.rejected)})."
            + (" The base sets the structure that is expected." if self.based else ""),
            self.rejected,
        )


def sound_rows(stack: Stack) -> tuple[Stack, list[Hashable]]:
    """The rows whose squared norm is finite, and the ids of the others."""
    sound = np.isfinite(stack._squares())
    if np.count_nonzero(sound) == len(sound):
        return stack, []
    bad = [key for key, fine in zip(stack.ids or (), sound, strict=True) if not fine]
    return (stack.take(sound) if sound.any() else stack), bad


def summarise(rejected: Mapping[Hashable, str]) -> str:
    shown = [f"client {key!r}: {reason}" for key, reason in list(rejected.items())[:3]]
    return "; ".join(shown) + ("; ..." if len(rejected) > 3 else "")


@functools.lru_cache(maxsize=64)
def _row_layout(size: int, dtype: DType, kind: str) -> Layout:
    return Layout([Slot((), (size,), dtype, kind)], None, {}, {})


def _count(n: int) -> int:
    if not n:
        raise TooFewUpdatesError("There are no updates.")
    if n > MAX_CLIENTS:
        raise PhalanxError(f"{n:,} updates pass the limit of {MAX_CLIENTS:,} in one round.")
    return n


def _fault(pieces: Mapping[Path, Array]) -> str:
    """Why a row's squared norm is not finite."""
    for path in sorted(pieces, key=label):
        for lo in range(0, len(pieces[path]), _SCAN):
            values = pieces[path][lo : lo + _SCAN]
            if not arrays.all_finite(values):
                return f"{label(path)} holds {'NaN' if (values != values).any() else 'infinity'}"
    return "the update is so large that its squared norm overflows"


def commonest(values: Iterable[T]) -> T:
    """Ties go to the first, which belongs to the lowest id."""
    return Counter(values).most_common(1)[0][0]


def _expected(clients: list[Parts], base: Any) -> Layout:
    """The layout of `base`, or else the one that most clients share."""

    def outline(leaves: Mapping[Path, Leaf]) -> frozenset[Any]:
        return frozenset((path, leaf.array.shape) for path, leaf in leaves.items())

    outlines = [outline(leaves) for leaves, _ in clients]
    if base is None:
        common = commonest(outlines)
        voters = [parts for parts, own in zip(clients, outlines, strict=True) if own == common]
    else:
        try:
            voters = [trees.take_apart(base)]
        except BadUpdateError as error:
            raise PhalanxError(f"The base is not usable: {error}.") from None
        common = outline(voters[0][0])
    shapes = [_containers(node) for _, node in voters]
    template, node = voters[shapes.index(commonest(shapes))]
    slots = []
    for path, leaf in template.items():
        forms = ((arrays.dtype_of(each[path].array), each[path].kind) for each, _ in voters)
        slots.append(Slot(path, tuple(leaf.array.shape), *commonest(forms)))
    peers = [leaves for (leaves, _), own in zip(clients, outlines, strict=True) if own == common]
    return Layout(slots, node, _agreed_ties([leaves for leaves, _ in voters], peers), template)


def _containers(node: Node | None) -> Hashable:
    """Container types and key order, which no single client may impose on the result."""
    if node is None:
        return None
    return node.type, tuple((key, _containers(child)) for key, child in node.children.items())


def _agreed_ties(voters: list[dict[Path, Leaf]], peers: list[dict[Path, Leaf]]) -> dict[Path, Path]:
    """Leaves that most voters hold in shared memory, and most clients send equal values in."""
    votes = Counter(tie for leaves in voters for tie in find_ties(leaves).items())
    ties = {
        alias: path
        for (alias, path), count in votes.items()
        if 2 * count > len(voters)
        and 2 * sum(same_values(p[alias].array, p[path].array) for p in peers) > len(peers)
    }
    return {alias: path for alias, path in ties.items() if path not in ties}
