"""`compare`: the table of attacks against defences."""

from typing import Any

from phalanx._core.atomic import PathLike
from phalanx._core.console import print_json
from phalanx._studies import report
from phalanx._studies.plans import FIFTH, make_plans
from phalanx._studies.request import Request
from phalanx._studies.results import Comparison
from phalanx._studies.study import Study

RULES = ["mean", "median", "multi_krum", "nnm+trimmed_mean"]
ATTACKS = ["none", "label_flip", "noise", "mean_reversal", "alie(z=1.5)"]


def compare(
    file: PathLike | None = None, /, *, progress: bool | None = None, **settings: Any
) -> Comparison:
    """Run every rule against every attack.

    Takes what `run` takes. Any setting given as a list is an axis of the grid. By default, a fifth
    of the clients attack. With `out`, runs are stored there, only the missing ones are computed,
    and a report is written. `workers` starts a local Dask cluster; `scheduler` is the address, the
    cluster or the client of your own. A run that raises is listed in `.failed`.

    >>> table = compare(rule=["mean", "median"], attack="noise", model="linear", rounds=20)
    >>> [(cell["rule"], cell["accuracy"] > 0.5) for cell in table.cells]
    [('mean', False), ('median', True)]
    """
    request = Request.read(file, settings)
    result = compare_request(request, progress)
    if request.json:
        print_json(result.to_dict())
    return result


def compare_request(request: Request, progress: bool | None = None) -> Comparison:
    plans = make_plans(request.expand(rule=RULES, attack=ATTACKS), FIFTH, bool(request.scheduler))
    result = Study(plans, request).carry_out(progress)
    if request.out is not None:
        report.write_if_possible(request.out, result)
    return result
