"""BackdoorIndicator: a planted task that honest training forgets."""

from typing import Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from phalanx import PhalanxError, Stack
from phalanx.errors import warn
from phalanx.rules import Array, Inputs, Round, Rule, Shapes, State, Step, Unconditional, dropped

_NOBODY_FORGOT = (
    "No client has forgotten the task that indicator planted, so it cannot tell who attacks, and "
    "keeps all. It needs more local training, such as local_epochs=2 with optimizer='heavy_ball'."
)
_NOT_LEARNED = (
    "The model has not learned the task that indicator planted, so honest clients may be dropped "
    "by chance. A model without batch norm can need a lower pull, such as indicator(pull=0.02)."
)


class Indicator(Unconditional, Rule, name="indicator"):
    """Before each round from `start`, teach the global model `rows` of noise with random labels.
    Drop a returned model that still has the accuracy `threshold` on one class of them, since
    backdoor training preserves its target; average the rest (Li and Dai, 2024).

    The planting is part of the result, so the server's rate must be 1. It leaves running statistics
    as they are. Start late, and give clients steps enough to forget: a round in which nobody has
    forgotten shows nothing, so it keeps everybody, with a warning. Nothing is proved of it, and it
    does not bound a large update. `learned` measures the accuracy that the planting has reached.
    With `skips_plateau`, a planting that has stopped making progress jumps to its last ten epochs.
    Outside the simulator, `root_data` shows it the shape of an input.
    """

    start: int = Field(default=2, ge=2)
    rows: int = Field(default=800, ge=1, le=1_000_000)
    epochs: PositiveInt = 200
    rate: PositiveFloat = 0.005
    pull: NonNegativeFloat = 0.2
    threshold: float = Field(default=0.95, gt=0, le=1)
    skips_plateau: bool = True
    needs = frozenset({"model"})
    sets_model = True
    needs_state = True
    revision = 2
    checked = "authors' code"
    checked_against = "ybdai7/Backdoor-indicator-defense"
    differences = (
        "The authors start in round 1,100, with batch norm and with clients that have momentum. "
        "Phalanx starts in round 2.",
        "They test returned models with the running statistics of the planted task; Phalanx uses "
        "the global model's.",
        "If no client has forgotten the task, they drop all, and Phalanx keeps all.",
        "They train through a plateau, as Phalanx does with skips_plateau=False.",
    )

    def check_fit(self, inputs: Inputs, shapes: Shapes) -> None:
        if not 2 <= inputs.classes <= self.rows:
            raise PhalanxError(f"{self.name} needs classes as targets, and a row for each.")

    def step(self, stack: Stack, state: State | None, round: Round) -> Step:
        model = round.model
        base = round.base
        kept = np.ones(len(stack), bool)
        seed = int(round.rng().integers(2**31) if state is None else state["seed"])
        x = model.random_inputs(self.rows, np.random.default_rng(seed))
        y = np.arange(self.rows) % model.outputs(base, x[:1]).shape[1]
        if state is not None and state["planted"]:
            updates = stack.values()
            for name in model.buffers:
                updates[:, model.columns(name)] = 0
            by_class = [(x[label :: y.max() + 1], y[y == label]) for label in np.unique(y)]
            recalled = np.max([model.accuracy(base + updates, data) for data in by_class], axis=0)
            has_forgotten = recalled < self.threshold
            if has_forgotten.any():
                kept = has_forgotten
            else:
                warn(_NOBODY_FORGOT)
        change = stack.combined(kept, max(kept.sum(), 1))[0]
        is_planted = False
        measurements = dropped(stack, kept)
        if round.index + 2 >= self.start:
            taught = stack.asarray(self._plant_task(base + change, (x, y), round)) - base
            is_planted = bool(stack.xp.isfinite(taught).all())
            if is_planted:
                change = taught
                measurements["learned"] = float(model.accuracy(base + taught, (x, y)))
                if measurements["learned"] < self.threshold:
                    warn(_NOT_LEARNED)
        return Step(change, {"seed": seed, "planted": is_planted}, measurements, kept)

    def _plant_task(self, weights: Array, data: tuple[Any, Any], round: Round) -> Array:
        """Train `weights` on the planted task, with a pull back towards where they began."""
        # Training for no epochs gives the same weights as a tensor.
        initial = round.model.fit(weights, data, round.rng(), epochs=0, rate=self.rate)

        def loss(current: Any, batch: Any) -> Any:
            return round.model.loss(current, batch) + self.pull * (current - initial).norm()

        rng = round.rng("batches")
        return round.model.fit(
            initial,
            data,
            rng,
            epochs=self.epochs,
            rate=self.rate,
            loss=loss,
            skips_plateau=self.skips_plateau,
        )
