"""Whole rounds of real models, beside the loop that a researcher would write in plain torch.

Nobody attacks, and the rule is the trimmed mean. The plain loop trains one client after another on
all cores, stacks their updates, and sorts the stack.
"""

import copy
import statistics
import time

import numpy as np
import torch
from timing import milliseconds, show
from torch.nn.utils import parameters_to_vector

import phalanx

BATCH, RATE, TURNS = 32, 0.01, 3
CASES = [  # The model, an input's shape, the clients, their local steps, and the rounds to time.
    ("textcnn", (32,), 20, 1, 4),
    ("textcnn(embedding=128, filters=100, kernels=(3, 4, 5))", (48,), 13, 2, 4),
    ("textcnn(embedding=200, filters=128, kernels=(2, 5))", (64,), 9, 3, 4),
    ("lenet", (1, 28, 28), 20, 5, 4),
    ("lenet", (3, 24, 24), 13, 3, 4),
    ("cnn", (1, 28, 28), 20, 4, 4),
    ("cnn", (3, 32, 32), 13, 3, 4),
    ("resnet18", (3, 32, 32), 6, 2, 2),
]


def words(size: tuple[int, ...], vocabulary: int, rng: np.random.Generator) -> np.ndarray:
    """Numbers of words, which follow Zipf's law."""
    odds = 1 / np.arange(1, vocabulary + 1)
    return rng.choice(vocabulary, size=size, p=odds / odds.sum())


def rows(shape: tuple[int, ...], count: int = 3000) -> tuple[object, np.ndarray]:
    """Random images or texts."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=count)
    if len(shape) > 1:
        return rng.integers(256, size=(count, *shape), dtype=np.uint8), labels
    texts = words((count, *shape), 19_999, rng)
    return [" ".join(f"w{word}" for word in text) for text in texts], labels


def plain_round(model: torch.nn.Module, batches: list, clients: int, steps: int) -> float:
    started = time.perf_counter()
    local = copy.deepcopy(model).train()
    base, updates = parameters_to_vector(model.parameters()).detach(), []
    for client in range(clients):
        local.load_state_dict(model.state_dict())
        optimiser = torch.optim.SGD(local.parameters(), lr=RATE)
        for step in range(steps):
            x, y = batches[(client * steps + step) % len(batches)]
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(local(x), y).backward()
            optimiser.step()
        updates.append(parameters_to_vector(local.parameters()).detach() - base)
    f = clients // 5
    change = torch.stack(updates).sort(dim=0).values[f : clients - f].mean(0)
    torch.nn.utils.vector_to_parameters(base + change, model.parameters())
    return time.perf_counter() - started


def batches_for(model: torch.nn.Module, shape: tuple[int, ...]) -> list:
    """Batches that are ready in memory, so that loading costs the plain loop nothing."""
    size = (8, BATCH, *shape)
    if len(shape) > 1:
        x = torch.rand(size)
    else:
        x = torch.from_numpy(words(size, model.embedding.num_embeddings, np.random.default_rng(1)))
    return list(zip(x, torch.randint(10, size[:2]), strict=True))


def settings_of(model: str, shape: tuple[int, ...], clients: int, steps: int) -> dict:
    settings = {"data": rows(shape), "test_fraction": 0.01, "normalize": False, "lr": RATE}
    settings |= {"model": model, "clients": clients, "local_steps": steps, "batch_size": BATCH}
    settings |= {"rule": "trimmed_mean", "f": clients // 5, "eval_every": 10**6, "explain": False}
    return settings | ({"length": shape[0]} if len(shape) == 1 else {})


def case(model: str, shape: tuple[int, ...], clients: int, steps: int, rounds: int) -> list[str]:
    settings = settings_of(model, shape, clients, steps)
    ours, theirs = [], []
    for _ in range(TURNS):
        run = phalanx.run(**settings, rounds=rounds + 1, progress=False)
        ours.append(run.seconds_per_round)
        batches = batches_for(run.model, shape)
        theirs += [plain_round(run.model, batches, clients, steps) for _ in range(rounds)][1:]
    times = statistics.median(ours), statistics.median(theirs)
    sizes = " × ".join(map(str, shape)), str(clients), str(steps)
    return [f"`{model}`", *sizes, *map(milliseconds, times), f"{times[1] / times[0]:.1f}×"]


def main() -> None:
    header = ["Model", "Input", "Clients", "Steps", "Phalanx, ms", "Plain loop, ms", "Speed-up"]
    show("A round beside a plain torch loop", header, [case(*each) for each in CASES])
