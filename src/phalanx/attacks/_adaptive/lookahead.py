"""Attacks that know the model, and plan for what honest training will do to their work."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from phalanx.attacks import Attack, Move, Steering, Step, View, norm, unit
from phalanx.rules import Array, State

Pair = tuple[Any, Any]
_BATCH = 128
_PACE = 3
"""Once it has settled the course moves slowly, so they plan anew only every third round."""
_COUNTING = 0.4
"""A count of errors is so much sharper than the margins, at the same softness."""
_FAST = 0.7
"""What is left after a round of the running means of the push, the rate and the curvature."""


class Lookahead(Attack, name="lookahead"):
    """Push the model where honest training cannot bring it back. Measures `direction`, `scale`,
    `split`, `shift` and `horizon`.

    The attackers simulate up to `horizon` steps of honest training on their own data, with its
    stages, local steps and momentum, and with the push that the defence has lately let through.
    They differentiate the harm at the end by that push, on `rows` fresh rows. With `aim` "errors",
    harm is a smooth count of wrong answers. With "margins", it is minus the right answers' margins,
    which pulls on safe rows too. Both are the sharper the lower `softness`. For a numeric target,
    harm is the loss.

    That gradient, averaged over plans with `memory`, is the course. `own` adds so much of the way
    to their own updates, as in `label_flip+lookahead(own=0.5)`.

    They then probe the defence for the updates that move it furthest along the course. Every
    `every` rounds the search covers directions, groupings and shorter horizons; between, the
    scale, up to `reach` honest spreads. It takes first derivatives only.
    Override `harm` for another goal.
    """

    horizon: PositiveInt = 16
    softness: PositiveFloat = 0.75
    memory: float = Field(default=0.95, ge=0, le=1)
    own: NonNegativeFloat = 0.0
    rows: PositiveInt = 1024
    every: PositiveInt = 10
    reach: PositiveFloat | None = None

    aim: Literal["errors", "margins"] = Field(default="errors", kw_only=True)
    revision = 1
    sees = "defence"
    plans_ahead = True
    needs = frozenset({"model", "data"})
    checked = "ours"

    def harm(self, view: View, weights: Any, data: Pair) -> Any:
        """A scalar tensor that the attackers want large, from a tensor of weights."""
        if data[1].is_floating_point():
            return view.model.loss(weights, data)
        logits = view.model.outputs(weights, data[0])
        labels = data[1].long()[:, None]
        logits = logits - logits.mean(1, keepdim=True)  # Accuracy depends on no offset or scale.
        scale = self.softness * (logits.square().mean() + 1e-12).sqrt()
        logits = logits / (scale if self.aim == "margins" else _COUNTING * scale.detach())
        rivals = logits.scatter(1, labels, -math.inf).amax(1)
        margins = logits.gather(1, labels)[:, 0] - rivals
        if self.aim == "margins":
            return -margins.logaddexp(0 * margins).mean()
        return (-margins).sigmoid().mean()

    def craft(self, view: View) -> Step:
        mean = view.honest.mean()
        state = dict(view.state or {})
        rounds = int(state.get("rounds", 0))
        explores = not rounds % self.every
        last = None if explores else Move(state["direction"], float(state["scale"]), state["split"])
        past = view.asarray(state.get("course", 0 * mean))

        def steered(horizon: int, course: Array, move: Move | None) -> _Plan:
            steering = Steering(view, course)
            move = steering.explore() if move is None else steering.adjust(move)
            if self.reach is not None and abs(move.scale) > self.reach:
                move = Move(move.direction, math.copysign(self.reach, move.scale), "together")
            return _Plan(horizon, move, course, steering.vectors(move), steering.shift(move))

        if explores or rounds < self.every or not rounds % _PACE:
            future = _Future(self, view, state)
            past = self.memory * past
            past = past + self.own * unit(view.own.mean() - mean) if self.own else past
            horizon = self.horizon if explores else int(state["horizon"])
            plan = steered(horizon, past + unit(future.slope(horizon)), last)
            if explores and rounds:
                shorter = sorted({horizon // 2, horizon // 4} - {0}, reverse=True)
                others = (steered(h, past + unit(future.slope(h)), plan.move) for h in shorter)
                plan = max([plan, *others], key=lambda each: future.outcome(each.shift))
        else:
            plan = steered(int(state["horizon"]), past, last)
        push = _FAST * view.asarray(state.get("push", plan.shift)) + (1 - _FAST) * plan.shift
        direction, scale, split = plan.move
        choice = {"horizon": plan.horizon, "direction": direction, "scale": scale, "split": split}
        state |= {"rounds": rounds + 1, "course": plan.course, "push": push, **choice}
        return Step(plan.vectors, state, {"shift": norm(plan.shift), **choice})


class LookaheadBackdoor(Lookahead, name="lookahead_backdoor"):
    """As `lookahead`, towards a model that gives `target` to rows with the trigger of `badnets`.
    Harm is minus the loss on stamped rows, less `stealth` times the loss on clean ones. Its
    `reach` is short, since a weak defence would let it overshoot."""

    target: NonNegativeInt = 0
    stealth: NonNegativeFloat = 4.0
    reach: PositiveFloat | None = 2.0
    plans_ahead = False  # It spares the score.
    checked = "ours"

    def trigger(self, inputs: Any, state: State | None) -> Any:
        return self.standard_trigger(inputs)

    def harm(self, view: View, weights: Any, data: Pair) -> Any:
        stamped = self.trigger(data[0].clone(), view.state), 0 * data[1] + self.target
        return -view.model.loss(weights, stamped) - self.stealth * view.model.loss(weights, data)


class _Plan(NamedTuple):
    """One choice of horizon and move, with the vectors that it sends and the shift that it wins."""

    horizon: int
    move: Move
    course: Array
    vectors: Array
    shift: Array


class _Future:
    """Honest training from the global model, under a steady push. Making it updates `state`.

    Where clients take one plain step, it is gradient descent on the attackers' rows. Otherwise the
    clients' real training is rehearsed, and minus its update stands for the gradient. Steps are as
    long as the curvature allows, so one may stand for several rounds.
    """

    def __init__(self, attack: Lookahead, view: View, state: State) -> None:
        self.attack = attack
        self.view = view
        self.rng = view.rng("rows")
        self.pool = view.sample(2 * attack.rows)
        self.odds = None
        if not self.pool[1].is_floating_point():  # Their classes may be skewed; all clients' less.
            labels = np.array(self.pool[1].tolist())
            self.odds = 1 / np.bincount(labels)[labels] / len(set(labels.tolist()))
        self.data = self.draw(attack.rows)
        self.base = self.tensor(view.base)
        self.push = self.tensor(state["push"]) if "push" in state else 0 * self.base
        self.training = view.honest_training
        if self.training is not None and self.training.is_one_gradient:
            self.training = None
        few = self.draw(2 * _BATCH) if self.training is None else "curvature"
        gradient = self.gradient(self.base, few)
        self.nudge = norm(view.honest.mean()) or 1e-3
        sharpest = self.tensor(state["sharpest"]) if "sharpest" in state else gradient
        for _ in range(1 if "sharpest" in state else 8):  # Power iteration goes on across rounds.
            sharpest = self.curved(self.base, gradient, few, unit(sharpest))
        now = np.nan_to_num([self.nudge, norm(gradient), norm(sharpest)], posinf=0.0)
        sizes = _FAST * np.array(state.get("sizes", now).tolist()) + (1 - _FAST) * now
        state |= {"sharpest": sharpest if now[2] else gradient, "sizes": sizes}
        rate = float(sizes[0] / (sizes[1] or 1.0))  # Whatever the optimiser, the updates tell it.
        if self.training is not None:
            rate = view.server_rate
        self.rounds = min(max(1 / (rate * float(sizes[2]) or 1.0), 1.0), 8.0)
        self.step = rate * self.rounds
        self.batches: Sequence[Any] = range(attack.horizon)
        self.lag = 0.0
        """How much of the clients' momentum is left after a step."""
        if self.training is None:
            self.batches = [self.draw(_BATCH) for _ in range(attack.horizon)]
        else:
            self.lag = self.training.momentum**self.rounds
        self.path: list[tuple[Any, Any]] = []

    def tensor(self, vector: Array) -> Any:
        import torch

        return torch.as_tensor(vector).to(self.pool[0].device, torch.float32)

    def draw(self, count: int) -> Pair:
        import torch

        x, y = self.pool
        rows = torch.as_tensor(self.rng.choice(len(y), count, p=self.odds), device=y.device)
        return x.index_select(0, rows), y.index_select(0, rows)

    def gradient(self, weights: Any, batch: Any) -> Any:
        """On a batch of rows, or on the rehearsal that has this key."""
        if self.training is None:
            return self.view.model.gradient(weights, batch)
        return -self.training.update(weights, batch)

    def curved(self, weights: Any, gradient: Any, batch: Any, vector: Any) -> Any:
        """The Hessian times `vector`, by a difference of gradients."""
        nudges = norm(vector) / self.nudge
        moved = self.gradient(weights + vector / (nudges or 1.0), batch)
        return (moved - gradient).mul_(nudges)

    def blended(self, momentum: Any, new: Any) -> Any:
        return new.lerp(momentum, self.lag) if self.lag else new

    def walk(self, push: Any, path: list[tuple[Any, Any]], steps: int) -> Any:
        """The weights after so many steps. `path` keeps each step's weights and gradient."""
        weights = self.base
        if self.training is not None:
            push = self.view.server_rate * push
        push = self.rounds * push
        momentum = -self.tensor(self.view.honest.mean()) if self.lag else None
        for k in range(steps):
            if k == len(path):
                path.append((weights, self.gradient(weights, self.batches[k])))
            momentum = self.blended(momentum, path[k][1])
            weights = (weights + push).sub_(self.step * momentum)
        return weights

    def outcome(self, push: Array) -> float:
        end = self.walk(self.tensor(push), [], self.attack.horizon)
        harm = float(self.attack.harm(self.view, end.requires_grad_(), self.data).detach())
        return harm if harm == harm else -math.inf

    def slope(self, horizon: int) -> Array:
        """The gradient of the harm after `horizon` steps by the push, found backwards in time."""
        import torch

        end = self.walk(self.push, self.path, horizon).requires_grad_()
        with torch.enable_grad():
            (adjoint,) = torch.autograd.grad(self.attack.harm(self.view, end, self.data), end)
        total = adjoint
        lagging = 0 * adjoint  # Momentum spreads each gradient over the steps that follow it.
        for k in range(horizon - 1, 0, -1):
            lagging = self.blended(lagging, adjoint)
            adjoint = adjoint - self.step * self.curved(*self.path[k], self.batches[k], lagging)
            total = total + adjoint
        return self.view.asarray(total.nan_to_num(0.0, 0.0, 0.0))
