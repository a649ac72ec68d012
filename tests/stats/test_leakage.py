"""The SNR, the t-test and correlation attacks, against naive float64."""

import functools
import pickle
import re

import h5py
import numpy as np
import pandas
import pytest
import torch

import phalanx
from phalanx import PhalanxError, Stack, stats
from phalanx.stats import _input, _reduction
from phalanx.stats._aes import sbox
from support import STORED

TABLE = np.random.default_rng(9).normal(size=(5, 7))


def naive_snr(x, labels):
    means = np.array([x[labels == label].mean(axis=0) for label in np.unique(labels)])
    signal = means[np.unique(labels, return_inverse=True)[1]]
    return signal.var(axis=0) / (x - signal).var(axis=0)


def naive_t(a, b, order):
    if order > 1:
        a, b = (
            ((s - s.mean(axis=0)) / (s.std(axis=0) if order == 3 else 1)) ** order for s in (a, b)
        )
    spread = sum(s.var(axis=0, ddof=order == 1) / len(s) for s in (a, b))
    return (a.mean(axis=0) - b.mean(axis=0)) / np.sqrt(spread)


def naive_cpa(x, values, table):
    return np.array(
        [np.corrcoef(table[:, own], x.T)[: len(table), len(table) :] for own in values.T]
    )


def traces(dtype, n=301, d=150):
    rng = np.random.default_rng(n)
    values = rng.integers(7, size=(n, 3))
    offset = {"i1": -60, "u1": 100, "i2": -30_000, ">i2": 9, "u2": 65_000, "f2": 0}.get(dtype, 1e6)
    x = (rng.gamma(2, 5, (n, d)) + values[:, :1] + offset).astype(dtype)
    return x, x.astype("f8") - x[0].astype("f8"), values


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", ">i2", "u2", "i4", "i8", "f2", "f4", "f8"])
@pytest.mark.slow
def test_every_type_at_a_large_offset(backend, dtype):
    x, plain, values = traces(dtype)
    close(stats.snr(x, values), [naive_snr(plain, own) for own in values.T])
    close(stats.snr(x, values[:, 0] * -1.5), naive_snr(plain, values[:, 0]))
    close(stats.cpa(x, values, TABLE), naive_cpa(plain, values, TABLE))
    for order in (1, 2, 3):
        close(stats.welch_t(x[:99], x[99:], order), naive_t(plain[:99], plain[99:], order))


@pytest.mark.parametrize("dtype", ["i1", "u2", "f4"])
def test_the_snr_over_several_tiles_and_strips_with_classes_that_are_rare(dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(100, size=(8300, 131)).astype(dtype)
    labels = np.c_[rng.integers(3, size=8300), rng.geometric(0.01, 8300), np.arange(8300) // 4200]
    for found, classes in zip(stats.snr(x, labels), labels.T, strict=True):
        means = pandas.DataFrame(x, dtype=float).groupby(classes).transform("mean").to_numpy()
        np.testing.assert_allclose(found, means.var(0) / (x - means).var(0), rtol=1e-6)


def test_long_runs_of_extreme_values_do_not_overflow():
    x, labels = np.full((140_000, 33), 32_767, np.int16), np.arange(140_000) // 100_000
    x[0], x[::7, 1:], x[-9:] = -32_768, -32_768, 0
    close(stats.snr(x, labels), naive_snr(x.astype("f8"), labels))


def test_constants_and_nan_spoil_only_their_column_and_tensors_stay_tensors():
    x, plain, values = traces("f8", d=4)
    x[:, 0], x[0, 1], x[:, 2] = 0.1, np.nan, values[:, 0]
    found = stats.snr(torch.tensor(x), values[:, 0])
    assert found[:3].isnan().all()
    assert found[3] == pytest.approx(naive_snr(plain, values[:, 0])[3])
    assert np.isnan(stats.cpa(x, values, np.r_[TABLE, [[0.3] * 7]])).sum() == 3 * (5 * 2 + 4)
    assert np.isnan(stats.welch_t(x[:99], x[99:], 3)).tolist() == [True, True, False, False]


ACCUMULATORS = {
    "moments": (lambda: stats.Moments(5), lambda x, values: (x,)),
    "t": (lambda: stats.TTest(3), lambda x, values: (x, values[:, 0] > 2)),
    "sides": (lambda: stats.TTest(2), lambda x, v: (x[v[:, 0] > 2], x[v[:, 0] <= 2])),
    "snr": (stats.SNR, lambda x, values: (x, values)),
    "cpa": (lambda: stats.CPA(TABLE), lambda x, values: (x, values)),
}


@pytest.mark.parametrize("dtype", ["i2", "f8"])
@pytest.mark.parametrize("name", ACCUMULATORS)
def test_any_cuts_any_order_of_merging_and_a_file_between(name, dtype, tmp_path, monkeypatch):
    (make, given), (x, _, values) = ACCUMULATORS[name], traces(dtype)
    whole, rng, running, parts = (
        make().update(*given(x, values)),
        np.random.default_rng(0),
        make(),
        [],
    )
    for rows in np.split(np.arange(len(x)), [1, 2, 40, 41, 200]):
        phalanx.save_state(running.update(*given(x[rows], values[rows])), tmp_path / "state")
        running = phalanx.load_state(tmp_path / "state")
        parts.append(pickle.loads(pickle.dumps(make().update(*given(x[rows], values[rows])))))
    close(running.result(), whole.result())
    for _ in range(3):
        shuffled = [make(), *(parts[k] for k in rng.permutation(len(parts))), make()]
        close(functools.reduce(lambda a, b: a.merge(b), shuffled).result(), whole.result())
    monkeypatch.setattr(_input, "_CHUNK_BYTES", 9000)
    np.save(tmp_path / "x.npy", x)
    close(make().update(*given(Stack.open(tmp_path / "x.npy"), values)).result(), whole.result())


def test_moments_are_central():
    x, plain, _ = traces("f8")
    found = stats.Moments(6).update(x)
    close(found.result(1), (x.mean(axis=0), plain.var(axis=0, ddof=1)))
    for order in range(2, 7):
        close(found.central(order), ((plain - plain.mean(axis=0)) ** order).mean(axis=0))


def test_stored_accumulators_open():
    x, _, values = traces("i2", 30, 3)
    stored = phalanx.load_state(STORED / "accumulators-2.safetensors")
    for name, (make, given) in ACCUMULATORS.items():
        twice = make().update(*given(x, values)).update(*given(x, values))
        close(stored[name].update(*given(x, values)).result(), twice.result())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x, v: stats.cpa(x, v + 1, TABLE), "from 0 to 6"),
        (lambda x, v: stats.SNR().update(x, -v), "whole numbers"),
        (lambda x, v: stats.SNR().update(x, v).update(x[:, 1:], v), "earlier"),
        (lambda x, v: stats.SNR().update(x, v).update(x, v[:, :2]), "labels a row"),
        (lambda x, v: stats.CPA(TABLE).merge(stats.CPA(2 * TABLE)), "table"),
        (lambda x, v: stats.SNR().merge(stats.CPA(TABLE)), "only with another"),
        (lambda x, v: stats.TTest().update(x, v[:, 0]), "0 or 1"),
        (lambda x, v: stats.welch_t(x, x, 4), "orders"),
        (lambda x, v: stats.SNR().result(), "no rows"),
    ],
)
def test_mistakes(call, cause):
    with pytest.raises(PhalanxError, match=cause):
        call(*traces("i2")[::2])


KEY = np.frombuffer(bytes.fromhex("2b7e151628aed2a6abf7158809cf4f3c"), np.uint8)


def aes(n=600, seed=0):
    rng = np.random.default_rng(seed)
    texts, x = rng.integers(256, size=(n, 16), dtype=np.uint8), rng.normal(0, 2, (n, 50))
    x[:, 1:49:3] += np.bitwise_count(sbox()[texts ^ KEY])
    return (4 * x).astype(np.int8), texts


def test_the_s_box_is_that_of_fips_197():
    assert bytes(sbox()[[0, 1, 0x10, 0x53, 0xFF]]).hex() == "637ccaed16"
    assert len(set(sbox())) == 256
    assert stats.aes_table("inverse_sbox")[0xE0, 0x0D] == (0x53).bit_count()


def test_the_rank_curve():
    (x, texts), table = aes(), stats.aes_table()
    counts, ranks = stats.rank_curve(x, texts, table, bytes(KEY))
    for count, own in list(zip(counts, ranks, strict=True))[1::3]:
        scores = abs(naive_cpa(x[:count], texts[:count], table)).max(axis=2)
        assert own.tolist() == (scores >= scores[range(16), KEY][:, None] - 1e-12).sum(1).tolist()
    mean = stats.rank_curve(x, texts, table, KEY, [12, 600], shuffles=3)[1]
    assert (ranks[-1] == 1).all()
    assert (mean[1] == 1).all()
    assert (mean[0] % 1).any()


@pytest.fixture
def files(tmp_path):
    x, texts = aes()
    with h5py.File(tmp_path / "a.ets", "w") as file:
        file.create_dataset("traces", data=x[:250], chunks=True, compression="gzip")
        file["metadata/plaintext"], file["metadata/key"] = texts[:250], [KEY] * 250
        file["metadata/odd"] = texts[:250, :1] & 1
    rest = {"plaintext": texts[250:], "key": [KEY] * 350, "odd": texts[250:, 0] & 1}
    np.savez(tmp_path / "b.npz", traces=x[250:], **rest)
    return tmp_path / "a.ets", tmp_path / "b.npz"


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--workers", "2"]])
def test_the_command_finds_the_key_in_bands_and_on_workers(cli, files, more, monkeypatch):
    monkeypatch.setattr(_reduction, "_SUMS", 16 * 256 * 26)
    (x, texts), flags = aes(), ["--group-by", "odd", "--order", "2", "--json", *more]
    found = cli("stats", *files, "--stat", "cpa,snr,welch_t", *flags).json
    assert found["key"] == found["true_key"] == KEY.tolist()
    assert all(found["significant"])
    assert found["key_samples"] == list(range(1, 49, 3))
    assert 20 < found["traces_needed"] < 400
    close(found["cpa"], abs(stats.cpa(x, texts, stats.aes_table())).max(axis=2))
    close(found["snr"], stats.snr(x, texts[:, 0] & 1))
    close(found["welch_t"], naive_t(*(x[texts[:, 0] & 1 == k] * 1.0 for k in (0, 1)), 2))


@pytest.mark.parametrize("shape", [(16,), (1, 16)])
def test_a_file_of_the_key_s_bytes_is_the_key(cli, tmp_path, shape):
    x, texts = aes()
    np.savez(tmp_path / "a.npz", traces=x, plaintext=texts)
    np.save(tmp_path / "key.npy", KEY.reshape(shape))
    found = cli(
        "stats", tmp_path / "a.npz", "--stat", "cpa", "--key", tmp_path / "key.npy", "--json"
    )
    assert found.json["true_key"] == KEY.tolist()


def test_the_command_claims_no_key_from_noise(cli, files, tmp_path):
    out = cli("stats", *files, "--stat", "snr,cpa", "--plot", tmp_path / "a.svg").out
    assert f"Key: {bytes(KEY).hex()}" in out
    drawn = re.findall(r">([^<]*)</text>", (tmp_path / "a.svg").read_text())
    assert {"rank of the true guess", "100"} <= set(drawn)
    assert "$" not in "".join(drawn)
    np.save(tmp_path / "other.npy", aes(seed=1)[1])
    out = cli("stats", *files, "--stat", "cpa", "--against", tmp_path / "other.npy").out
    assert "Key: " + "??" * 16 in out
    assert "0 of the true key's 16" in out
    assert "differs" in cli("stats", *files, "--stat", "cpa", "--key", "plaintext").err
    found = cli("stats", *files, "--stat=cpa", "--against=plaintext[3]", "--json").json
    assert found["key"] == found["true_key"] == [0x16]


def test_the_snr_follows_the_attacked_round(cli, tmp_path):
    (x, texts), others = aes(), aes(seed=1)[1]
    np.savez(path := tmp_path / "a.npz", traces=x, plaintext=others, ciphertext=texts)
    found = cli("stats", path, "--stat=snr", "--leakage=inverse_sbox", "--json").json
    close(found["snr"], stats.snr(x, texts))
    assert "inverse_sbox" in cli("stats", path, "--stat=snr", "--leakage=inverse_box").err


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_trace_is_left_out_and_hides_no_leak(bad, tmp_path, cli):
    rng = np.random.default_rng(0)
    fixed = np.arange(400) % 2
    traces = rng.normal(size=(400, 6)) + fixed[:, None] * (np.arange(6) == 2)
    wanted = phalanx.stats.welch_t(traces[2::2], traces[1::2])
    traces[0] = bad
    np.savez(tmp_path / "set.npz", traces=traces, fixed=fixed)
    line = ["--stat", "welch_t", "--group-by", "fixed", "--out", tmp_path / "t.npz"]
    assert cli("stats", tmp_path / "set.npz", *line).status == 0
    with np.load(tmp_path / "t.npz") as found:
        np.testing.assert_allclose(found["welch_t"], wanted)
        assert found["left_out"].tolist() == [0]


def test_key_ranks_brings_tensors_to_the_host_itself(monkeypatch):
    import torch

    monkeypatch.delattr(torch.Tensor, "__array__")  # NumPy cannot read a GPU's tensor.
    monkeypatch.setattr(torch.Tensor, "__len__", None)
    scores = torch.tensor([[0.1, 0.5, 0.3]], requires_grad=True)
    assert stats.key_ranks(scores, torch.tensor([2])).tolist() == [2]
