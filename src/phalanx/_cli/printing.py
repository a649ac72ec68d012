"""Results as a person reads them."""

import textwrap
from typing import TYPE_CHECKING, Any

from phalanx._experiments.tables import aligned

if TYPE_CHECKING:
    from phalanx._experiments.results import Comparison, Run

_HEADLINE = ("model", "clients", "byzantine", "f", "partition", "rounds")


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, 100, initial_indent=indent, subsequent_indent=indent or "  ", break_on_hyphens=False
    )


def comparison(result: "Comparison") -> None:
    if result.runs:
        configs = [each.config for each in result.runs]
        shared = [k for k in _HEADLINE if all(c[k] == configs[0][k] for c in configs)]
        print("Test accuracy, with " + ", ".join(f"{k} = {configs[0][k]}" for k in shared))
        print(f"\n{result}")
    for note in dict.fromkeys(n for each in result.runs for n in each.notes if "diverged" not in n):
        print(note)


def run(result: "Run") -> None:
    settings = ", ".join(f"{k}={v}" for k, v in result.config.items() if v is not None)
    print(_wrapped(f"Settings: {settings}"), end="\n\n")
    names = ("round", "accuracy", "loss", "validation_accuracy", "backdoor_success")
    columns = [name for name in names if name in result.history[0]]
    rows = [[_figure(record.get(name)) for name in columns] for record in result.history]
    print("\n".join(aligned([columns, *rows])), end="\n\n")
    config, parameters = result.config, result.parameters
    print(f"Clients: {config['clients']}, {config['byzantine']} Byzantine; f = {config['f']}")
    print(f"Parameters: {parameters['total']:,} in total, {parameters['trainable']:,} trainable")
    print(f"Time: {result.seconds:.1f} s, {1000 * result.seconds_per_round:.1f} ms a round")
    if found := result.detection:
        print(
            f"Detection: precision {found['precision']:.2f}, recall {found['recall']:.2f}, "
            f"false-positive rate {found['false_positive_rate']:.2f}"
        )
    for note in result.notes:
        print(note)
    print(f"Accuracy: {result.accuracy:.4f}")


def _figure(value: Any) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def components(found: dict[str, list[dict[str, Any]]]) -> None:
    for kind, entries in found.items():
        print(kind.capitalize())
        for entry in entries:
            facts = [entry.get("requirement"), "needs f" if entry.get("needs_f") else None]
            facts += [f"{key}: {entry[key]}" for key in ("promise", "sees") if key in entry]
            listed = "; ".join(filter(None, facts))
            print(f"  {entry['spec']}" + (f"  [{listed}]" if listed else ""))
            print(_wrapped(entry["description"].split("\n")[0], " " * 6))
        print()
