"""Defences that run the model, against NumPy's reading of a small one."""

import numpy as np
import pytest
import torch
from numpy.linalg import norm
from scipy.special import log_softmax, softmax
from torch import nn

import phalanx
from phalanx import PhalanxError, Stack, aggregate, rules
from support.methods import convolutional, images
from support.oracles import clip_to, krum, lowest, median, trimmed_mean

RNG = np.random.default_rng(0)
MODEL = nn.Sequential(nn.Linear(5, 6, bias=False), nn.Tanh(), nn.Linear(6, 3)).double()
W, ROWS = RNG.normal(0, 0.5, 51), RNG.normal(size=(60, 5))
LABELS = ROWS[:, :3].argmax(1)
GIVEN = {"base": W, "model": MODEL, "root_data": (ROWS, LABELS)}


def features(w, rows=ROWS):
    return np.tanh(rows @ w[:30].reshape(6, 5).T)


def logits(w):
    return features(w) @ w[30:48].reshape(3, 6).T + w[48:]


def losses(w):
    return -log_softmax(logits(w), axis=1)[np.arange(60), LABELS]


def errors(w):
    return logits(w).argmax(1) != LABELS


def updates(n, seed):
    rng = np.random.default_rng(seed)
    return rng.normal(0, 0.3, (n, 51)) * rng.uniform(0.5, 2, (n, 1))


def rejection(x, f, rule, *scores):
    models = [W + rule(np.delete(x, i, axis=0), f) for i in range(len(x))]
    gone = {i for score in scores for i in lowest([score(w).mean() for w in models], f)}
    return rule(np.delete(x, list(gone), axis=0), f)


def zeno(x, f):
    scores = [losses(W + u).mean() - losses(W).mean() + norm(u) ** 2 / (200 * 0.1 * 51) for u in x]
    return x[lowest(scores, len(x) - f)].mean(axis=0)


def flare(x, f):
    def kernel(a, b):
        return np.exp(-(norm(a[:, None] - b, axis=2) ** 2) / a.shape[1])

    rows = ROWS[np.bincount(LABELS).argmax() == LABELS][:20]
    own, votes = [features(W + u, rows) for u in x], np.zeros(len(x))
    within = [kernel(a, a)[~np.eye(20, dtype=bool)].mean() for a in own]
    for i, a in enumerate(own):
        gaps = [within[i] + within[j] - 2 * kernel(a, b).mean() for j, b in enumerate(own)]
        votes[[j for j in np.argsort(gaps) if j != i][: len(x) // 2 - 1]] += 1
    return softmax(votes / votes.mean()) @ x


def flshield(x, f):
    def score(i):
        cosines = (x @ x[i] / norm(x, axis=1) / norm(x[i])).clip(min=0)
        alike = cosines * np.minimum(1, norm(x[i]) / norm(x, axis=1)) * (np.arange(len(x)) != i)
        blend = 0.25 * x[i] + 0.75 * alike @ x / alike.sum() if alike.any() else x[i]
        return min((losses(W) - losses(W + blend))[k == LABELS].mean() for k in range(3))

    best = lowest([-score(i) for i in range(len(x))], (len(x) + 1) // 2)
    return np.mean([clip_to(x[i], np.median(norm(x, axis=1))) for i in best], axis=0)


ORACLES = {
    "lfr+median": lambda x, f: rejection(x, f, median, losses),
    "lfr+trimmed_mean": lambda x, f: rejection(x, f, trimmed_mean, losses),
    "lfr+krum": lambda x, f: rejection(x, f, krum, losses),
    "err+trimmed_mean": lambda x, f: rejection(x, f, trimmed_mean, errors),
    "err(union=True)+median": lambda x, f: rejection(x, f, median, errors, losses),
    "zeno": zeno,
    "flare": flare,
    "flshield": flshield,
}


@pytest.mark.parametrize("spec", ORACLES)
def test_against_the_oracle(backend, spec):
    for seed, n in enumerate([9, 10, 13, 16]):
        x = updates(n, seed)
        found = aggregate(W + x, spec, f=2, **GIVEN).value - W
        np.testing.assert_allclose(found, ORACLES[spec](x, 2), atol=1e-9)


@pytest.mark.parametrize("rule", [rules.Median(), rules.TrimmedMean()])
def test_results_without_each_row_share_their_work_even_beside_huge_rows(backend, rule):
    for n, f in [(2, 0), (3, 0), (6, 2), (7, 2), (12, 1)]:
        x = updates(n, n).round(1)
        x[: min(f, 1)] *= 1e100
        each = [rule.reduce(Stack(np.delete(x, i, axis=0)), f) for i in range(n)]
        np.testing.assert_allclose(rule.reduce_without_each(Stack(x), f), each, atol=1e-12)


def test_a_subclass_that_changes_the_result_does_not_inherit_that():
    class Negated(rules.Median):
        def reduce(self, stack, f):
            return -super().reduce(stack, f)

    x = updates(9, 0)
    found = aggregate(W + x, phalanx.chain("lfr", Negated()), f=2, **GIVEN).value - W
    np.testing.assert_allclose(
        found, rejection(x, 2, lambda x, f: -median(x, f), losses), atol=1e-9
    )


def test_trying_the_rest_of_a_chain_leaves_its_state_alone():
    x, state, alone = updates(9, 1), None, None
    for _ in range(3):
        out = aggregate(W + x, "lfr+centered_clipping", f=2, state=state, **GIVEN)
        kept = np.delete(x, out.measurements["lfr/dropped"], axis=0)
        expected = aggregate(kept, "centered_clipping", state=alone)
        np.testing.assert_allclose(out.value - W, expected.value, atol=1e-12)
        state, alone = out.state, expected.state


SETTING = {"data": images(600), "test_data": images(150, seed=1), "model": convolutional}
SETTING |= {"clients": 10, "root_size": 60, "lr": 0.2, "local_steps": 3, "clean_run": False}


@pytest.mark.parametrize(
    ("rule", "byzantine"), [("zeno", 7), ("lfr+mean", 2), ("flshield", 3), ("clip+flare", 3)]
)
def test_they_keep_out_clients_who_climb_the_loss(rule, byzantine):
    setting = SETTING | {"attack": "sign_flip+scaling(5)", "byzantine": byzantine, "rounds": 30}
    assert phalanx.run(**setting).accuracy < 0.4
    run = phalanx.run(**setting, rule=rule)
    assert run.accuracy > 0.95
    assert run.filtering["attackers_share"] < byzantine / 20


def test_deepsight_drops_a_cluster_that_learned_one_class():
    rng, model = np.random.default_rng(2), nn.Linear(8, 10).double()
    x = rng.normal(0, 0.1, (12, 90))
    x[:3] = 0.001 * x[:3]
    x[:3, [*range(8), 80]] += 0.3
    root = rng.random((4, 8)), np.arange(4)
    out = aggregate(x, "deepsight(inputs=500)", model=model, root_data=root)
    assert out.measurements["deepsight/suspect"].tolist() == [True] * 3 + [False] * 9
    assert out.measurements["deepsight/dropped"] == [0, 1, 2]
    expected = np.mean([clip_to(u, np.median(norm(x, axis=1))) for u in x[3:]], axis=0)
    np.testing.assert_allclose(out.value, expected)


@pytest.mark.parametrize("seed", range(4))
def test_deepsight_decides_as_with_all_its_inputs_and_draws_far_fewer(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 10))
    rows = []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    x = torch.randn(12, 238) * 0.1
    x[:3, 108:] *= 0.01
    x[:3, 108:120] += 0.3
    given = {"model": model, "root_data": (np.zeros((2, 8), "f4"), [0, 1]), "seed": seed}
    early = aggregate(x, "deepsight", **given)
    drawn = sum(rows)
    whole = aggregate(x, "deepsight(tolerance=0)", **given)
    assert early.measurements["deepsight/dropped"] == whole.measurements["deepsight/dropped"] != []
    assert sum(rows) - drawn >= 2 * 3 * 20_000 > 3 * drawn


def test_the_indicator_drops_those_who_have_not_forgotten():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 3))
    base = nn.utils.parameters_to_vector(model.parameters()).detach()
    given = {"model": model, "root_data": (np.zeros((2, 30), "f4"), [0, 1]), "seed": 0}
    spec = "indicator(rows=30, rate=0.05, pull=0.01, epochs=300)"
    first = aggregate(base.expand(4, -1), spec, base=base, state=None, **given)
    assert first.measurements["indicator/dropped"] == []
    assert norm(first.value - base) > 1
    assert first.measurements["indicator/learned"] == 1
    with pytest.warns(phalanx.PhalanxWarning, match="has not learned"):
        pinned = aggregate(base[None], "indicator(rows=30, pull=9)", base=base, state=None, **given)
    assert pinned.measurements["indicator/learned"] < 0.6
    forgetful = base + 0.01 * torch.randn(3, len(base))
    forgetful[:, -99:] *= 0
    forgetful[:, -99:-3] = -first.value[-99:-3].reshape(1, -1)
    sent = torch.cat([first.value[None], forgetful])
    second = aggregate(sent, spec, base=first.value, state=first.state, **given)
    assert second.measurements["indicator/dropped"] == [0]
    unchanged = first.value.expand(4, -1)
    with pytest.warns(phalanx.PhalanxWarning, match="No client has forgotten"):
        second = aggregate(unchanged, spec, base=first.value, state=first.state, **given)
    assert second.measurements["indicator/dropped"] == []


@pytest.mark.parametrize(("rate", "settles"), [(0.05, True), (1e-4, False)])
def test_the_indicator_skips_a_plateau_but_not_slow_progress(rate, settles):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 3))
    batches = []
    model.register_forward_hook(lambda *_: batches.append(1))
    base = nn.utils.parameters_to_vector(model.parameters()).detach()
    given = {"model": model, "root_data": (np.zeros((2, 30), "f4"), [0, 1]), "seed": 0}

    def planted(**options):
        batches.clear()
        rule = rules.Indicator(rows=200, rate=rate, pull=0.05, threshold=0.1, **options)
        change = aggregate(base[None], rule, base=base, state=None, **given).value - base
        return change, len(batches)

    (whole, all_batches), (short, some_batches) = planted(skips_plateau=False), planted()
    if settles:
        assert some_batches < all_batches / 2
        elsewhere_on_it = [planted(skips_plateau=False, epochs=k)[0] for k in (100, 170)]
        assert all(norm(short - whole) < norm(other - whole) for other in elsewhere_on_it)
    else:
        assert some_batches == all_batches
        assert torch.equal(short, whole)


def test_crfl_predicts_by_a_vote_at_the_end():
    class Rigged(rules.Mean):
        def voting_models(self, state, rng):
            for label in (2, 1, 1):
                yield np.r_[np.zeros(192), np.eye(3)[label]]

    setting = SETTING | {"model": "linear", "rounds": 20, "attack": "badnets(target=1)"}
    plain, rigged = (phalanx.run(**setting, byzantine=1, rule=rule) for rule in ("mean", Rigged()))
    assert rigged.history[:-1] == plain.history[:-1]
    assert rigged.loss == plain.loss
    assert (rigged.accuracy, rigged.backdoor_success) == (pytest.approx(1 / 3), 1)
    noisy = [
        phalanx.run(**setting, byzantine=1, rule=f"crfl(noise=0.1, copies={k})") for k in (0, 200)
    ]
    assert noisy[1].accuracy >= noisy[0].accuracy
    assert noisy[1].loss == noisy[0].loss


TABLE = {"data": (ROWS, LABELS), "model": "mlp"}
NUMBERS = {"data": (ROWS, ROWS[:, 0]), "objective": "regression"}


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"attack": "blended"} | TABLE, "is for images, but this data is table"),
        ({"attack": "iba"} | TABLE, "is for images"),
        ({"attack": "cerberus"} | TABLE, "tunes pixels"),
        ({"attack": "a3fl"} | TABLE, "needs images"),
        ({"attack": "a3fl", "model": "mlp"}, "compares convolutions, but the model has none"),
        ({"attack": "three_dfed", "model": "mlp"}, "needs a convolution"),
        ({"attack": "three_dfed", "byzantine": 1}, "two attackers"),
        ({"attack": "chameleon", "model": "linear"}, "only one layer"),
        ({"rule": "crfl"}, "default radius is for a linear model"),
        ({"rule": "crfl(30)", "server_lr": 0.5}, "sets the next model itself"),
        ({"rule": "indicator", "server_momentum": 0.9}, "sets the next model itself"),
        ({"rule": "auror(layer='fc')"}, "finds no layer 'fc'"),
        ({"rule": "err+median", "model": "mlp"} | NUMBERS, "use lfr"),
        ({"rule": "flshield", "model": "mlp"} | NUMBERS, "compares classes"),
        ({"rule": "deepsight", "model": "mlp"} | NUMBERS, "a row for each class"),
    ],
)
def test_what_does_not_suit_is_refused_before_training(setting, reason, monkeypatch):
    monkeypatch.delattr("phalanx._simulation.simulation.Simulation.step")
    given = {
        "data": images(60),
        "model": convolutional,
        "clients": 5,
        "byzantine": 2,
        "root_size": 9,
    }
    with pytest.raises(PhalanxError, match=reason):
        phalanx.compare(**given | {"rule": "mean", "attack": "none"} | setting)
