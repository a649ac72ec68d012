"""The table of attacks against defences, and its written forms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len

Cell = dict[str, Any]
DIVERGED = "* diverged, and counted at chance accuracy"


@dataclass(frozen=True)
class Table:
    setting: dict[str, Any]
    cells: dict[tuple[str, str], Cell]

    @property
    def title(self) -> str:
        return ", ".join(f"{name} = {value}" for name, value in self.setting.items())

    @property
    def rules(self) -> list[str]:
        return list(dict.fromkeys(rule for rule, _ in self.cells))

    @property
    def attacks(self) -> list[str]:
        return sorted(dict.fromkeys(attack for _, attack in self.cells), key=lambda a: a != "none")

    @property
    def footnotes(self) -> list[str]:
        cells = self.cells.values()
        notes = {
            DIVERGED: any(cell["diverged"] for cell in cells),
            "± half the 95% interval over seeds": any(c["interval"] is not None for c in cells),
            "(in brackets) backdoor success": any("backdoor_success" in cell for cell in cells),
        }
        return [note for note, applies in notes.items() if applies]

    def worst(self, rule: str) -> Cell:
        own = [cell for (name, _), cell in self.cells.items() if name == rule]
        return min(own, key=lambda cell: cell["accuracy"])

    def rows(self) -> list[list[str]]:
        """The header, then a row for each rule."""
        rows = [["rule", *map(attack_label, self.attacks), "worst case"]]
        for rule in self.rules:
            entries = [entry(self.cells.get((rule, attack))) for attack in self.attacks]
            rows.append([rule, *entries, f"{self.worst(rule)['accuracy']:.3f}"])
        return rows


def tables(cells: Sequence[Cell]) -> list[Table]:
    """One table for each setting of the grid's other axes."""
    found: dict[str, Table] = {}
    for cell in cells:
        table = found.setdefault(repr(cell["setting"]), Table(cell["setting"], {}))
        table.cells[cell["rule"], cell["attack"]] = cell
    return list(found.values())


def attack_label(attack: str) -> str:
    return "no attack" if attack == "none" else attack


def entry(cell: Cell | None) -> str:
    if cell is None:
        return "-"
    text = f"{cell['accuracy']:.3f}" + ("*" if cell["diverged"] else "")
    if cell["interval"] is not None:
        text += f" ± {cell['interval']:.3f}"
    return text + (f" ({cell['backdoor_success']:.2f})" if "backdoor_success" in cell else "")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows as lines, with a rule under the first. Nothing is wrapped or cut."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return [
        "  ".join(t + " " * (w - cell_len(t)) for t, w in zip(row, widths, strict=True)).rstrip()
        for row in ruled
    ]


def as_text(table: Table) -> str:
    return "\n".join(filter(None, [table.title, *aligned(table.rows()), *table.footnotes]))
