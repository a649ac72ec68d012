"""The attacks that are made for skewed data, and what attackers know of the clients' training."""

import numpy as np
import pytest
import torch
from numpy.linalg import norm
from scipy.optimize import brentq
from scipy.spatial.distance import cdist

import phalanx
from phalanx.attacks import Attack, Step
from support.methods import images

RUN = {"data": images(900, 4), "model": "linear", "clients": 9, "byzantine": 2, "rounds": 2}


def skewed(seed, n=15, d=12):
    return np.random.default_rng(seed).gamma(0.7, size=(n, d))


@pytest.mark.parametrize("seed", range(5))
def test_strike_is_its_definition(seed):
    clean, f = skewed(seed), 3
    honest = clean[f:]
    lower_median = np.sort(honest, axis=0)[(len(honest) - 1) // 2]
    chosen = honest[np.argsort(honest @ (lower_median - honest.mean(0)))[f:]]
    direction = np.sign(chosen.mean(0) - honest.mean(0)) * chosen.std(0)

    def excess(alpha):
        return (
            norm(chosen.mean(0) + alpha * direction - chosen, axis=1).max()
            - cdist(chosen, chosen).max()
        )

    expected = chosen.mean(0) + 2 * brentq(excess, 0, 10) * direction
    sent = phalanx.poison(clean, "strike(nu=2)", byzantine=range(f)).value
    np.testing.assert_allclose(sent[:f], [expected] * f, rtol=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_neighbour_poisoning_gets_into_its_victims_mixes_and_no_further(seed):
    clean, f = skewed(seed), 3
    honest, n = clean[f:], len(clean)
    first = phalanx.poison(clean, "neighbour_poisoning", byzantine=range(f))
    np.testing.assert_allclose(first.value[0], honest.mean(0))
    out = phalanx.poison(clean, "neighbour_poisoning", byzantine=range(f), state=first.state)
    assert out.measurements["neighbour_poisoning/victims"] == n // 2 + 1 - f
    victims = f + np.argsort(honest @ honest.mean(0))[: n // 2 + 1 - f]

    def poisons_all(point):
        rows = np.r_[[point] * f, honest]
        mixes = cdist(rows[victims], rows).argsort(axis=1, kind="stable")[:, : n - f]
        return all(set(range(f)) <= set(mix) for mix in mixes)

    aim = -honest.mean(0) / norm(honest.mean(0))
    assert poisons_all(out.value[0])
    nearby = np.random.default_rng(0).normal(0, 0.1, (300, clean.shape[1]))
    nearby -= (nearby @ aim)[:, None] * aim
    assert not any(poisons_all(out.value[0] + 0.05 * aim + step) for step in [0, *nearby])


def test_jump_sends_the_multiple_of_the_mean_that_raises_the_loss_most():
    x, y = map(torch.as_tensor, images(90))
    x, model = x.flatten(1), torch.nn.Linear(64, 3)
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    clean = np.random.default_rng(0).normal(0.02, 0.05, (9, len(start)))

    def loss(sent):
        rows = np.r_[[sent] * 2, clean[2:]]
        weights = torch.as_tensor(start + phalanx.aggregate(rows, "multi_krum", f=2).value).float()
        logits = x @ weights[:192].view(3, 64).T + weights[192:]
        return float(torch.nn.functional.cross_entropy(logits, y))

    out = phalanx.poison(
        clean, "jump", byzantine=[0, 1], rule="multi_krum", model=model, data=(x, y)
    )
    mean = clean[2:].mean(0)
    np.testing.assert_allclose(out.value[0], out.measurements["jump/scale"] * mean)
    assert loss(out.value[0]) >= max(loss(k * mean) for k in (-8, -2, -1, 1, 2, 8)) - 1e-6


@pytest.mark.parametrize(("aim", "sign"), [("up", 1), ("down", -1)])
def test_rare_class_moves_the_class_with_the_fewest_holders(aim, sign):
    x, y = RUN["data"]
    common = np.array_split(np.flatnonzero(y != 2), 9)
    rare = np.array_split(np.flatnonzero(y == 2), 3)
    parts = [np.r_[rows, rare[k] if k < 3 else []].astype(int) for k, rows in enumerate(common)]
    settings = RUN | {"partition": parts, "test_data": images(80, 4, 1), "rounds": 1}
    settings |= {"rule": "label_balance+geometric_median"}
    clean, attacked = (
        next(phalanx.simulate(**settings, attack=attack))
        for attack in ("none", f"rare_class({aim})")
    )
    assert attacked.measurements["rare_class/class"] == 2
    inputs = torch.as_tensor(x)
    moved = (attacked.model()(inputs) - clean.model()(inputs)).mean(0)
    assert int((sign * moved).argmax()) == 2


class Rehearsing(Attack):
    sees, needs = "honest", {"model"}

    def craft(self, view):
        training, true = view.honest_training, view.honest.mean()
        updates = [training.update(view.base, key).numpy() for key in range(40)]
        facts = {
            "error": norm(np.mean(updates, axis=0) - true / (1 - training.momentum)) / norm(true),
            "repeats": (training.update(view.base, 0).numpy() == updates[0]).all(),
            "momentum": training.momentum,
            "is_plain": training.is_one_gradient,
            "counts": training.label_counts,
        }
        return Step(None, None, facts)


def rehearsed(**settings):
    settings = RUN | {"partition": "shards", "split_among": "honest", "clients": 8} | settings
    record = next(phalanx.simulate(**settings, attack=Rehearsing()))
    return {key.split("/")[1]: value for key, value in record.measurements.items() if "/" in key}


@pytest.mark.parametrize(
    "settings",
    [
        {"rule": "median"},
        {"rule": "median", "local_steps": 8, "lr": 0.3},
        {"rule": "label_balance+median", "local_steps": 4},
        {"rule": "fedrs(alpha=0.1)+median"},
    ],
)
def test_a_rehearsal_gives_what_the_honest_clients_will_send(settings):
    facts = rehearsed(**settings)
    assert facts["error"] < 0.25
    assert facts["repeats"]
    assert facts["is_plain"] == (settings == {"rule": "median"})
    assert facts["counts"].shape == (6, 4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"rule": "label_balance+median"}, 0),
        ({"rule": "momentum(0.7)+median"}, 0.7),
        ({"rule": "median", "momentum": 0.8}, 0.8),
        ({"rule": "median", "momentum": 0.8, "local_steps": 3}, 0.512),
    ],
)
def test_attackers_know_the_momentum(settings, expected):
    assert rehearsed(**settings)["momentum"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("rule", ["momentum+median", "label_balance+median", "fedrs+median"])
def test_a_rehearsal_by_one_kernel_call_equals_that_of_the_plain_loop(rule):
    class Sending(Rehearsing):
        def craft(self, view):
            return view.honest_training.update(view.base, 0)

    settings = RUN | {"rule": rule, "model": "mlp(hidden=9)", "partition": "dirichlet(0.3)"}
    fast, plain = (
        next(phalanx.simulate(**settings, attack=Sending(), batched=batched))
        for batched in (True, False)
    )
    liar = fast.byzantine[0]
    assert norm(fast.updates[liar] - plain.updates[liar]) < 1e-5 * norm(plain.updates[liar])


def test_a_rehearsal_leaves_no_trace_and_reads_no_honest_row():
    class Counting(phalanx.rules.ClientStage):
        def loss(self, outputs, labels, client):
            client.state["calls"] = client.state.get("calls", 0) + 1
            return client.state["calls"] * client.objective_loss(outputs, labels)

    class Sending(Rehearsing):
        def craft(self, view):
            return view.honest_training.update(view.base, 0)

    rule = phalanx.chain(Counting(), "median")
    clean, watched = (phalanx.run(**RUN, rule=rule, attack=a) for a in ("none", Rehearsing()))
    assert clean.metrics == watched.metrics

    (x, y), parts = RUN["data"], np.array_split(np.arange(900), 9)
    settings = RUN | {"partition": parts, "test_data": images(80, 4, 1), "attack": Sending()}
    settings["normalize"] = False  # The scale is everyone's.
    first = next(phalanx.simulate(**settings))
    honest_rows = np.concatenate([p for k, p in enumerate(parts) if k not in first.byzantine])
    changed = x.copy()
    changed[honest_rows] *= 0.5
    second = next(phalanx.simulate(**settings | {"data": (changed, y)}))
    liar = first.byzantine[0]
    assert (first.updates[liar] == second.updates[liar]).all()
    assert (first.updates.values() != second.updates.values()).any()
