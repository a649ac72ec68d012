"""`run`: one experiment."""

from typing import Any

from phalanx._console import print_json, progress_bar
from phalanx._experiments.planning import make_plans
from phalanx._experiments.results import Run
from phalanx._experiments.runner import execute
from phalanx._experiments.settings import PathLike, Request


def run(file: PathLike | None = None, /, *, progress: bool | None = None, **settings: Any) -> Run:
    """Train one model under one attack and one defence.

    Args:
        file: A TOML file of settings. Keyword arguments override it.
        progress: Whether to show a progress bar; by default, only on a terminal.
        settings: The flags of `phalanx run`. `data` may also be a torch `Dataset` or `(x, y)`
            arrays, `model` a module or a function that makes one, and `rule` and `attack` objects.

    >>> run(model="linear", rounds=30, byzantine=4, attack="noise", rule="median").accuracy > 0.5
    True
    """
    request = Request.read(file, settings)
    result = run_request(request, progress)
    if request.json:
        print_json(result.to_dict())
    return result


def run_request(request: Request, progress: bool | None = None) -> Run:
    (plan,) = make_plans([request.one()])
    with progress_bar("Training", plan.rounds, progress) as advance:
        return execute(plan, advance, keep_model=True)
