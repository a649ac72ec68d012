"""How time and memory grow: with n and d, with the population, with workers, and with files."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
import unittest.mock
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from timing import Work, milliseconds, race, show

import phalanx
from phalanx.models import Inputs, ResNet18

MB = 1e6


def extra_memory(work: Work) -> int:
    """The peak of what NumPy and the kernels allocate, the result included."""
    work()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth() -> None:
    found = phalanx.components()
    specs = [entry["name"] for entry in found["rules"]]
    specs += [f"{entry['name']}+median" for entry in found["stages"]]
    rng, rows = np.random.default_rng(0), []
    shapes = (20, 250_000), (200, 250_000), (20, 2_500_000)
    stacks = [rng.standard_normal(shape, np.float32) for shape in shapes]
    for spec in specs:
        costs = []
        for x in stacks:
            work = functools.partial(phalanx.aggregate, x, spec, f=len(x) // 5, reference=x[0])
            try:
                costs.append((extra_memory(work) / MB, race({"Phalanx": work}, 3)["Phalanx"]))
            except phalanx.PhalanxError:
                costs.append(None)
        if costs[0] is None:  # It needs a model or a graph.
            continue
        (memory, seconds), *larger = costs
        factors = [
            f"{c[1] / seconds:.1f}×, {c[0] / memory:.1f}×" if c else "refused" for c in larger
        ]
        rows.append([spec, milliseconds(seconds), f"{memory:.0f}", *factors])
    header = ["Rule", "ms", "Extra MB", "Time, memory at 10 n", "At 10 d"]
    show("Growth from n = 20, d = 250,000 (20 MB)", header, rows)


def state_dicts() -> None:
    inputs = Inputs(kind="image", shape=(3, 32, 32), classes=10)
    models = [ResNet18(norm="batch").build(inputs).state_dict() for _ in range(21)]
    base, size = models.pop(), sum(t.nbytes for model in models for t in model.values())
    rows = []
    for spec in "median", "multi_krum", "geometric_median", "nnm+trimmed_mean", "centered_clipping":
        work = functools.partial(phalanx.aggregate, models, spec, f=4, base=base)
        memory, seconds = extra_memory(work), race({"Phalanx": work}, 3)["Phalanx"]
        rows.append([spec, milliseconds(seconds), f"{memory / MB:.0f}", f"{memory / size:.0%}"])
    show(f"20 ResNet-18 state dicts, {size / MB:.0f} MB", ["Rule", "ms", "Extra MB", "Share"], rows)


def population() -> None:
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(256, (320_000, 1, 28, 28), dtype=torch.uint8, generator=generator)
    y = torch.randint(10, (len(x),), generator=generator)
    setting = {"data": (x, y), "test_data": (255 - x[:100], y[:100]), "per_round": 100, "f": 20}
    setting |= {"rule": "trimmed_mean", "attack": "alie(z=1.5)", "rounds": 200, "progress": False}
    rows = []
    for momentum in 0.0, 0.9:
        times: dict[int, list[float]] = {100: [], 10_000: []}
        for clients in [*times] * 2:
            run = phalanx.run(**setting, clients=clients, byzantine=clients // 5, momentum=momentum)
            times[clients].append(run.seconds)
        small, large = map(statistics.fmean, times.values())
        rows.append([str(momentum), f"{small:.1f}", f"{large:.1f}", f"{large / small:.2f}×"])
    header = ["Client momentum", "100 clients, s", "10,000 clients, s", "Ratio"]
    show("A run of mlp, 200 rounds of 100 clients", header, rows)


def command(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak resident MB of one command, on Linux."""
    script = (
        "import atexit, re, phalanx._cli as cli;"
        "status = lambda: open('/proc/self/status').read();"
        "atexit.register(lambda: print(re.search(r'VmHWM:\\s*(\\d+)', status())[1]));"
        "cli.main()"
    )
    started = time.perf_counter()
    line = [sys.executable, "-c", script, *map(str, arguments)]
    out = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - started, int(out.split()[-1]) * 1024 / MB


def workers() -> None:
    study = ["compare", "--model=linear", *(f"--seed={seed}" for seed in range(6))]
    command(*study, "--rounds=1")
    with unittest.mock.patch.dict(os.environ, PHALANX_NUM_THREADS="1"):
        one = command(*study)[0]
    others = command(*study)[0], command(*study, "--workers=2")[0]
    row = [f"{one:.0f}", *(f"{seconds:.0f} ({one / seconds:.2f}×)" for seconds in others)]
    show(
        "The default table for linear at six seeds, start-up included",
        ["One core, s", "The default, s", "`--workers 2`, s"],
        [row],
    )


def files() -> None:
    rng, rows = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as name:
        paths, out = (
            [Path(name, f"{k}.safetensors") for k in range(11)],
            Path(name, "out.safetensors"),
        )
        for size in 5_000_000, 50_000_000:
            for path in paths:
                safetensors.numpy.save_file({"w": rng.standard_normal(size, np.float32)}, path)
            for rule in "trimmed_mean", "multi_krum", "nnm+median":
                seconds, peak = command("aggregate", *paths, "--rule", rule, "--f=2", "--out", out)
                expected = phalanx.aggregate(
                    list(map(safetensors.numpy.load_file, paths)), rule, f=2
                )
                assert (safetensors.numpy.load_file(out)["w"] == expected.value["w"]).all()
                what = f"`aggregate`, {rule}, 11 files, {44 * size / 1e9:.1f} GB"
                rows.append([what, f"{seconds:.1f}", f"{peak:.0f}"])
        traces = np.lib.format.open_memmap(Path(name, "x.npy"), "w+", np.int16, (400_000, 5_000))
        traces.reshape(400, 1000, -1)[:] = rng.integers(1000, size=(1000, 5000))
        traces.flush()
        seconds, peak = command("stats", traces.filename, "--out", Path(name, "out.npz"))
        rows.append(["`stats`, int16, 4.0 GB", f"{seconds:.1f}", f"{peak:.0f}"])
    seconds = statistics.median(command("--help")[0] for _ in range(9))
    rows.append(["`--help`", f"{seconds:.2f}", f"{command('--help')[1]:.0f}"])
    show("Commands, with files in the page cache", ["Command", "s", "Peak resident MB"], rows)
