"""Trace statistics beside SCALib, and a key from a file of 4 GB."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import Work, milliseconds, race, show, versus

from merging import measured
from phalanx import stats


def contests(x: np.ndarray, texts: np.ndarray) -> dict[str, tuple[Work, Work]]:
    from scalib.attacks import Cpa
    from scalib.metrics import SNR, Ttest

    table, groups = stats.aes_table(), texts[:, 0] & 1
    models = np.ascontiguousarray(np.broadcast_to(table[0][:, None], (16, 256, x.shape[1])), float)

    def fitted(accumulator: object, labels: np.ndarray) -> object:
        accumulator.fit_u(x, labels)
        return accumulator

    found = {
        f"t-test, order {k}": (
            lambda k=k: stats.TTest(k).update(x, groups).result(),
            lambda k=k: fitted(Ttest(k), groups).get_ttest(),
        )
        for k in (1, 2, 3)
    }
    for k, name in (1, "one byte"), (16, "16 bytes"):
        own = np.ascontiguousarray(texts[:, :k])
        found[f"SNR, {name}"] = (
            lambda own=own: stats.snr(x, own),
            lambda own=own: fitted(SNR(256), own).get_snr(),
        )
        found[f"CPA, {name}"] = (
            lambda own=own: stats.cpa(x, own, table),
            lambda own=own, k=k: fitted(Cpa(256, Cpa.Xor), own).get_correlation(models[:k]),
        )
    return found


def main() -> None:
    rng, rows = np.random.default_rng(0), []
    for n, d in (20_000, 5_000), (60_000, 1_500), (200_000, 500):
        x = rng.integers(-1000, 1000, (n, d), np.int16)
        for name, pair in contests(x, rng.integers(256, size=(n, 16), dtype=np.uint16)).items():
            times = race(dict(zip(("Phalanx", "SCALib"), pair, strict=True)), turns=5)
            rows.append(versus(f"{name}, {n:,} × {d:,}", times))
        read = race({"Phalanx": x.max})["Phalanx"]
        rows.append([f"One read on one core, {n:,} × {d:,}", milliseconds(read), "", ""])
    show("int16 traces", ["Work", "Phalanx, ms", "SCALib, ms", "Ratio"], rows)


def key() -> None:
    import h5py

    rng, rows = np.random.default_rng(0), []
    secret = rng.integers(256, size=16, dtype=np.uint8)
    for n, d in (400_000, 5_000), (40_000, 50_000):
        with (
            tempfile.TemporaryDirectory() as name,
            h5py.File(path := Path(name, "a.ets"), "w") as file,
        ):
            texts = file["metadata/plaintext"] = rng.integers(256, size=(n, 16), dtype=np.uint8)
            traces = file.create_dataset("traces", (n, d), np.int16)
            for lo in range(0, n, 1000):
                part = rng.integers(-35, 36, (1000, d), np.int16)
                part[:, 7 :: d // 16 + 1] += stats.aes_table()[secret, texts[lo : lo + 1000]]
                traces[lo : lo + 1000] = part
            file.close()
            line = [sys.executable, "-m", "phalanx", "stats", path, "--stat=cpa", "--json"]
            found = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
            right = str((np.array(found["key"]) == secret).sum())
            rows.append([f"{n:,} × {d:,}", right, *measured(line, Path(name, "none"), 1)])
    show("phalanx stats --stat cpa, 4 GB of int16", ["Traces", "Bytes found", "s", "Peak MB"], rows)
