"""The sparse ways back through convolutions, against torch's autograd in float64."""

import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import phalanx
from phalanx._compute.cpu import convolution
from phalanx._learning.engines.convolutions import PooledConvolution, TextConvolution
from phalanx._learning.model import waiting
from phalanx.attacks import Attack
from support.methods import nudged

RNG = np.random.default_rng(0)
Y = np.arange(120) % 4
X = (RNG.integers(200, size=(4, 3, 13, 11))[Y] + RNG.integers(56, size=(120, 3, 13, 11))).astype(
    "u1"
)
IMAGES = {"data": (X, Y), "test_data": nudged(X, Y), "clients": 5, "rounds": 2, "batch_size": 9}
TEXTS = [" ".join(f"w{k}" for k in RNG.integers(30, size=3 + k % 9)) for k in range(120)]


def pooled(x, weight, bias):
    return F.max_pool2d(F.conv2d(x, weight, bias), 2).relu()


def assert_agree(ours, plain, given, loss):
    results = []
    for function, dtype in (ours, torch.float32), (plain, torch.float64):
        leaves = [each.to(dtype).requires_grad_() for each in given]
        out = function(*leaves)
        results.append(
            [out.double(), *(g.double() for g in torch.autograd.grad(loss(out), leaves))]
        )
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def whole_numbers(rng, *shape):
    """Their sums are exact, and many tie."""
    return torch.from_numpy(rng.integers(-2, 3, size=shape)).float()


@pytest.mark.parametrize("seed", range(30))
def test_a_pooled_convolution_of_any_shape_with_ties(seed):
    rng = np.random.default_rng(seed)
    rows, channels, filters = (int(2 ** rng.uniform(0, 5.5)) for _ in range(3))
    window = rng.integers(1, 6, size=2)
    x = whole_numbers(rng, rows, channels, *(window + rng.integers(1, 8, size=2)))
    given = x, whole_numbers(rng, filters, channels, *window), whole_numbers(rng, filters)
    errors = whole_numbers(rng, *pooled(*given).shape)
    assert_agree(PooledConvolution.apply, pooled, given, lambda out: (out * errors).sum())


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("reduce", [lambda out: out.max(3).values, lambda out: out.sum(3)])
def test_a_text_convolution_whatever_follows_it(seed, reduce):
    rng = np.random.default_rng(seed)
    rows, channels, filters, width = rng.integers(1, [40, 40, 20, 5])
    x = whole_numbers(rng, rows, channels, 1, width + rng.integers(9))
    given = x, whole_numbers(rng, filters, channels, 1, width), whole_numbers(rng, filters)
    errors = whole_numbers(rng, rows, filters, 1)
    assert_agree(TextConvolution.apply, F.conv2d, given, lambda out: (reduce(out) * errors).sum())


@pytest.mark.parametrize("place", range(4))
def test_pooling_does_not_hide_nan(place):
    x = torch.ones(1, 1, 2, 2).flatten().index_fill(0, torch.tensor(place), np.nan).view(1, 1, 2, 2)
    assert PooledConvolution.apply(x, torch.ones(1, 1, 1, 1), None).isnan().all()


def relu_first():
    block = nn.Conv2d(3, 5, (3, 2), padding=(1, 2), bias=False), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*block, nn.Flatten(), nn.Tanh(), nn.Linear(210, 4))


def other_pooling():
    block = nn.Conv2d(3, 5, 3), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()
    return nn.Sequential(*block, nn.Flatten(), nn.Linear(150, 4))


TEXT = {"data": (TEXTS, Y), "test_data": None, "model": "textcnn(7, 5, dense=6)", "length": 10}


@pytest.mark.parametrize(
    ("model", "is_sparse"),
    [
        ({"model": "cnn"}, True),
        ({"model": relu_first}, True),
        ({"model": other_pooling}, False),
        (TEXT, True),
    ],
)
@pytest.mark.parametrize("more", [{"momentum": 0.5}, {"local_steps": 3, "partition": "quantity"}])
def test_runs_equal_the_plain_loop(model, is_sparse, more, monkeypatch):
    calls, gradient = [], convolution.filter_gradient
    monkeypatch.setattr(convolution, "filter_gradient", lambda *a: calls.append(1) or gradient(*a))
    looped = phalanx.run(**IMAGES | model | more, batched=False)
    assert not calls
    fast = phalanx.run(**IMAGES | model | more)
    assert bool(calls) == is_sparse
    torch.testing.assert_close(fast.model.state_dict(), looped.model.state_dict())


class Flattening(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.convolution, self.head, self.how = nn.Conv2d(3, 2, 3), nn.Linear(198, 4), how

    def forward(self, x):
        return self.head(getattr(self.convolution(x), self.how)(len(x), -1))


@pytest.mark.parametrize("how", ["view", "reshape"])
def test_a_lone_client_trains_alike_whether_or_not_its_model_takes_channels_last(how):
    settings = IMAGES | {"clients": 1, "model": Flattening(how)}
    fast, looped = (phalanx.run(**settings, batched=b).model.state_dict() for b in (True, False))
    torch.testing.assert_close(fast, looped)


@pytest.mark.parametrize("model", ["cnn", "mlp"])
def test_the_model_as_a_function_has_every_derivative_of_the_plain_one(model):
    found = []

    class Derivatives(Attack):
        needs = {"model", "data"}

        def craft(self, view):
            x, y = view.sample(70)
            base = torch.as_tensor(view.base).float()
            weights, rows = base.clone().requires_grad_(), x.clone().requires_grad_()
            with torch.enable_grad():
                slope = view.model.gradient(weights, (rows, y))
                second = torch.autograd.grad(slope.square().sum(), (weights, rows))
                by_rows = torch.autograd.grad(view.model.loss(base, (rows, y)), rows)
            mapped = torch.vmap(lambda w: view.model.outputs(w, x))(torch.stack([base, 2 * base]))
            both = view.model.gradient(torch.stack([base, 2 * base]), (x, y))
            found.append([view.model.gradient(base, (x, y)), *second, *by_rows, mapped, both])
            return view.own.mean()

    for batched in (True, False):
        phalanx.run(
            **IMAGES | {"rounds": 1},
            model=model,
            byzantine=2,
            attack=Derivatives(),
            batched=batched,
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert all(each.abs().sum() > 0 for each in found[0])


def test_a_long_loop_says_so_once_after_its_first_steps(monkeypatch, caplog):
    clock = [0.0]
    monkeypatch.setattr(waiting.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(waiting, "_said", set())
    monkeypatch.setattr(logging.getLogger("phalanx"), "propagate", True)
    for seconds, said in (0.01, 0), (0.5, 1), (0.5, 1):
        for step in waiting.announced(range(200), "testing"):
            assert step < 2 or caplog.text.count("can take 100 seconds") == said
            clock[0] += seconds
