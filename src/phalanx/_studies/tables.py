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
    gaps: list[tuple[str, str]]
    """The rule and attack of each run that failed or has not finished."""

    @property
    def title(self) -> str:
        return ", ".join(f"{name} = {value}" for name, value in self.setting.items())

    @property
    def rules(self) -> list[str]:
        return list(dict.fromkeys(rule for rule, _ in (*self.cells, *self.gaps)))

    @property
    def attacks(self) -> list[str]:
        attacks = dict.fromkeys(attack for _, attack in (*self.cells, *self.gaps))
        return sorted(attacks, key=lambda attack: attack != "none")

    @property
    def footnotes(self) -> list[str]:
        cells = self.cells.values()
        notes = {
            DIVERGED: any(cell["diverged"] for cell in cells),
            "± half the 95% interval over seeds": any(c["interval"] is not None for c in cells),
            "(in brackets) backdoor success": any("backdoor_success" in cell for cell in cells),
            f"? failed or not finished ({len(self.gaps)} in all)": bool(self.gaps),
        }
        return [note for note, applies in notes.items() if applies]

    def text(self, rule: str, attack: str) -> str:
        cell = self.cells.get((rule, attack))
        return (f"{entry(cell)} ?" if cell else "?") if (rule, attack) in self.gaps else entry(cell)

    def worst(self, rule: str) -> Cell | None:
        """None while some run of the rule is missing: that one may be its worst."""
        own = [cell for (name, _), cell in self.cells.items() if name == rule]
        whole = all(name != rule for name, _ in self.gaps)
        return min(own, key=lambda cell: cell["accuracy"]) if whole else None

    def rows(self) -> list[list[str]]:
        """The header, then a row for each rule."""
        rows = [["rule", *map(attack_label, self.attacks), "worst case"]]
        for rule in self.rules:
            worst, entries = self.worst(rule), [self.text(rule, a) for a in self.attacks]
            rows.append([rule, *entries, f"{worst['accuracy']:.3f}" if worst else "?"])
        return rows


def tables(
    cells: Sequence[Cell], gaps: Sequence[tuple[dict[str, Any], str, str]] = ()
) -> list[Table]:
    """One table for each setting of the grid's other axes."""
    found: dict[str, Table] = {}

    def table(setting: dict[str, Any]) -> Table:
        return found.setdefault(repr(setting), Table(setting, {}, []))

    for cell in cells:
        table(cell["setting"]).cells[cell["rule"], cell["attack"]] = cell
    for setting, rule, attack in gaps:
        table(setting).gaps.append((rule, attack))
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
