"""The sparse ways back through convolutions, against torch's autograd in float64."""

import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import phalanx
from phalanx._compute.cpu import convolution, text
from phalanx._learning.engines.convolutions import PooledConvolution
from phalanx._learning.engines.text_convolution import TextConvolution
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
TEXT = {"data": (TEXTS, Y), "test_data": None, "model": "textcnn(7, 5, dense=6)", "length": 10}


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


AFTER_CONVOLUTION = [
    lambda out, maxima: maxima,
    lambda out, maxima: out.max(2).values,
    lambda out, maxima: out.sum(2),
    lambda out, maxima: maxima + out[:, :, 0],
]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("reduce", AFTER_CONVOLUTION)
def test_a_text_convolution_whatever_follows_it(seed, reduce):
    rng = np.random.default_rng(seed)
    rows, tokens, channels, filters, width = rng.integers(1, [40, 30, 300, 70, 5])
    places = torch.from_numpy(rng.integers(tokens, size=(rows, width + rng.integers(9))))
    shapes = (tokens, channels), (filters, channels, width), (filters,)
    errors = whole_numbers(rng, rows, filters)

    def ours(vectors, weight, bias):
        return reduce(*TextConvolution.apply(vectors, places, weight, bias)[:2])

    def plain(vectors, weight, bias):
        out = F.conv1d(vectors[places].transpose(1, 2), weight, bias)
        return reduce(out, out.max(2).values)

    given = [whole_numbers(rng, *shape) for shape in shapes]
    assert_agree(ours, plain, given, lambda out: (out * errors).sum())


@pytest.mark.parametrize("time", range(3))
def test_a_maximum_over_time_does_not_hide_nan(time):
    vectors = torch.ones(3, 1).index_fill(0, torch.tensor(time), np.nan)
    _, maximum, when = TextConvolution.apply(
        vectors, torch.arange(3)[None], torch.ones(1, 1, 1), None
    )
    assert (maximum.isnan().item(), when.item()) == (True, time)


class TextModel(nn.Module):
    """Its texts are as long as its vectors, so that no shape tells their axes apart."""

    def __init__(self, read, reduce):
        super().__init__()
        self.embedding = nn.Embedding(40, 10, padding_idx=0)
        self.convolution = nn.Conv1d(10, 4, 7)
        self.read, self.reduce = read, reduce

    def forward(self, tokens):
        return self.reduce(self.convolution(self.read(self.embedding(tokens))))


def doubled_going_back(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: 2 * gradient)
    return x


@pytest.mark.parametrize(
    ("read", "reduce"),
    [
        (lambda x: x.permute(0, 2, 1), lambda out: torch.max(out, -1)[0]),
        (lambda x: x, lambda out: out.max(1).values),
        (lambda x: x.mul_(2).transpose(1, 2), lambda out: out.relu_().max(2).values),
        (lambda x: x.transpose(1, 2).mul_(2), lambda out: out.max(2, keepdim=True)[0][..., 0]),
        (lambda x: x.transpose(1, 2).detach(), lambda out: out.max(2).values.mul_(2)),
        (lambda x: doubled_going_back(x).transpose(1, 2), lambda out: out.mean(2)),
        (lambda x: x.transpose(1, 2), lambda out: out.view(len(out), -1)[:, :4]),
    ],
)
def test_a_users_text_model_trains_as_in_the_plain_loop(read, reduce):
    settings = IMAGES | TEXT | {"model": TextModel(read, reduce), "local_steps": 2, "clients": 1}
    fast, looped = (phalanx.run(**settings, batched=b) for b in (True, False))
    torch.testing.assert_close(fast.model.state_dict(), looped.model.state_dict())
    assert fast.metrics["loss"] == pytest.approx(looped.metrics["loss"], rel=1e-5)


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
    kernels, name = (text, "gradients") if model is TEXT else (convolution, "filter_gradient")
    calls, gradient = [], getattr(kernels, name)
    monkeypatch.setattr(kernels, name, lambda *a: calls.append(1) or gradient(*a))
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
