"""When a defence stands, and how defences are ranked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phalanx._studies.advice.contest import Contender, Contest, spend_budget
from phalanx._studies.advice.entries import AdviceOptions
from phalanx._studies.audit.search import harm
from phalanx._studies.results.labels import BOUNDED
from phalanx._studies.shortlist import NEEDS
from phalanx._studies.tables.table import Cell, beats_constant, merit


@dataclass(frozen=True)
class Standard:
    """What a defence must reach to stand. Merits are scores, signed so that higher is better."""

    baseline: Cell
    options: AdviceOptions

    def least_merit(self, clean_merit: float) -> float:
        """The least merit that is within the tolerance of the plain mean's."""
        unit = 1.0 if self.baseline["headline"] in BOUNDED else abs(clean_merit)
        return clean_merit - self.options.tolerance * unit

    @property
    def threshold(self) -> float:
        least = self.least_merit(merit(self.baseline))
        if self.options.min_accuracy is not None and self.baseline["headline"] in BOUNDED:
            least = max(least, self.options.min_accuracy)
        return least

    def is_missed(self, defence: Contender, count: int) -> bool:
        """Whether the defence is known to lose against so many attackers."""
        if count in defence.faults:
            return True
        if (cell := defence.confirmed.get(count)) is None:
            return False
        return not (merit(cell) >= self.threshold - 1e-12 and beats_constant(cell))


def find_attacks(
    contest: Contest,
    plain: Contender,
    defences: Sequence[Contender],
    standard: Standard,
    drops_losers: bool,
) -> None:
    """Give each defence its finalists. One that falls at once is spared the race, for now."""
    if (budget := standard.options.budget) is not None:
        for defence in defences:
            spend_budget(defence, budget)
        return
    contest.play("The plain mean", [plain.first_plan])
    clean = contest.run_of(plain.first_plan)
    least = standard.least_merit(-harm(clean)) if clean else -math.inf
    places, fallen = contest.scout(defences, lambda run: -harm(run) >= least)
    for defence in fallen if drops_losers else ():
        contest.seed_finalists(defence)
        del places[defence]
    contest.race(places)


def judge(
    contest: Contest,
    defences: Sequence[Contender],
    counts: Sequence[int],
    standard: Standard,
    drops_losers: bool,
) -> None:
    """Find how far each defence stands.

    An attack that is not among the worst at one count can be the worst at another. So each
    defence meets the whole suite at the count that it seems to withstand, and is judged again.
    """
    while defences:
        _climb(contest, defences, counts, standard, drops_losers)
        defences = [each for each in defences if each.withstands not in {0, *each.raced_at}]
        contest.race({each: each.clean_plans[each.withstands] for each in defences})


def _climb(
    contest: Contest,
    defences: Sequence[Contender],
    counts: Sequence[int],
    standard: Standard,
    drops_losers: bool,
) -> None:
    """Confirm the finalists at one count after another, and note how far each defence stands."""
    standing = list(defences)
    for defence in defences:
        defence.withstands = 0
    for count in counts:
        entered = standing if drops_losers else defences
        contest.attack([each for each in entered if not standard.is_missed(each, count)], count)
        for defence in set(defences) - set(entered):
            defence.confirmed.pop(count, None)  # It is from before the attack that has now won.
        standing = [each for each in standing if not standard.is_missed(each, count)]
        for defence in standing:
            defence.withstands = count


def rank(defence: Contender) -> tuple[Any, ...]:
    """The most attackers first. Among those that stand alike, the one that needs least; and then
    the better score, at the count that it withstands or else at the first."""
    count = defence.withstands or min(defence.confirmed, default=0)
    is_sound = count in defence.confirmed and count not in defence.faults
    score = merit(defence.confirmed[count]) if is_sound else -math.inf
    return -defence.withstands, NEEDS.index(defence.needs) if defence.withstands else 0, -score
