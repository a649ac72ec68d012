"""Both strategies in Flower's own server loops, with clients in this process."""

import io

import numpy as np
import pytest
from sklearn.datasets import load_digits

import phalanx

pytest.importorskip("flwr")

from flwr import common
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity

from phalanx.flower import LegacyRobustStrategy, RobustStrategy

X, Y = load_digits(return_X_y=True)
X = X / 16
START = [np.zeros((64, 10), np.float32), np.zeros(10, np.float32), np.array(0)]
FAULTS = {1: "nan", 3: "shape", 5: "stray", 7: "liar"}


def accuracy(model):
    return ((X[1500:] @ model[0] + model[1]).argmax(axis=1) == Y[1500:]).mean()


def fit(model, node, fault=None):
    (weight, bias, steps), x, y = (a.copy() for a in model), X[node:1500:12], Y[node:1500:12]
    for _ in range(10):
        odds = np.exp(x @ weight + bias)
        errors = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[y]) / len(y)
        weight -= x.T @ errors
        bias -= errors.sum(axis=0)
    sound = [weight, bias, np.asarray(steps + 10)], 125, {"loss": 1.0}
    return {
        "nan": ([weight, bias * np.nan, sound[0][2]], 125, {"loss": np.nan}),
        "shape": ([weight.T, bias, sound[0][2]], *sound[1:]),
        "stray": (*sound[:2], {"loss": 1.0, "mood": 3}),
        "liar": ([-9 * weight, bias, sound[0][2]], 10**12, {"loss": 50.0}),
    }.get(fault, sound)


class Grid:
    def __init__(self, faults, edit=lambda node, content: content):
        self.faults, self.edit = faults, edit

    def get_node_ids(self):
        return list(range(12))

    def send_and_receive(self, messages, timeout=None):
        for message in messages:
            node, model = (
                message.metadata.dst_node_id,
                message.content["arrays"].to_numpy_ndarrays(),
            )
            model, count, metrics = fit(model, node, self.faults.get(node))
            metrics = MetricRecord({"num-examples": count, **metrics})
            content = RecordDict({"arrays": ArrayRecord(model), "metrics": metrics})
            yield Message(self.edit(node, content), reply_to=message)


class Proxy(ClientProxy):
    get_properties = get_parameters = reconnect = None
    OK = common.Status(common.Code.OK, "")

    def __init__(self, node, fault):
        super().__init__(str(node))
        self.train = lambda ins: fit(common.parameters_to_ndarrays(ins.parameters), node, fault)

    def fit(self, ins, timeout, group_id):
        model, count, metrics = self.train(ins)
        return common.FitRes(self.OK, common.ndarrays_to_parameters(model), count, metrics)

    def evaluate(self, ins, timeout, group_id):
        _, count, metrics = self.train(ins)
        return common.EvaluateRes(self.OK, metrics["loss"], count, metrics)


@pytest.fixture(autouse=True)
def _identity(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def start(strategy, grid, rounds=8):
    return strategy.start(grid, ArrayRecord(START), num_rounds=rounds)


@pytest.mark.parametrize("rule", ["multi_krum", "nnm+trimmed_mean", "centered_clipping", "fltrust"])
def test_the_strategy_trains_among_bad_clients(rule):
    reports = []

    def reference(number, arrays):
        return ArrayRecord(fit(arrays.to_numpy_ndarrays(), 0)[0])

    clean = start(FedAvg(), Grid({})).arrays.to_numpy_ndarrays()
    strategy = RobustStrategy(rule, f=0.25, on_round=reports.append, reference=reference)
    result = start(strategy, Grid(FAULTS))
    model, last = result.arrays.to_numpy_ndarrays(), reports[-1]
    assert accuracy(model) >= accuracy(clean) - 0.03 > 0.8 and model[2] == 80
    assert last.rejected == {1: "1 holds NaN", 3: "0 has shape (10, 64), not (64, 10)"}
    assert last.f == 3 and set(last.dropped_metrics) == {5, 7}
    assert last.influence[7] < 0.02 < last.influence[5]
    metrics = result.train_metrics_clientapp[8]
    assert metrics["phalanx/rejected"] == 2 and "mood" not in metrics
    assert (metrics["loss"], result.evaluate_metrics_clientapp[8]["loss"]) == pytest.approx((1, 1))


def test_the_legacy_strategy_trains_among_bad_clients():
    def train(faults, strategy):
        manager = SimpleClientManager()
        for node in range(12):
            manager.register(Proxy(node, faults.get(node)))
        server = Server(client_manager=manager, strategy=strategy)
        history, _ = server.fit(8, timeout=None)
        return accuracy(common.parameters_to_ndarrays(server.parameters)), history

    first = {"initial_parameters": common.ndarrays_to_parameters(START)}
    clean, _ = train({}, LegacyRobustStrategy("mean", **first))
    found, history = train(FAULTS, LegacyRobustStrategy("multi_krum", f=3, **first))
    assert found >= clean - 0.03 > 0.8
    assert history.metrics_distributed_fit["phalanx/rejected"][-1] == (8, 2)
    assert history.losses_distributed[-1] == (8, 1.0)


def test_the_mean_is_fedavg():
    def counted(node, content):
        content["metrics"]["num-examples"] = node + 1
        return content

    ours, theirs = (start(s, Grid({}, counted), 2) for s in (RobustStrategy("mean"), FedAvg()))
    np.testing.assert_allclose(ours.arrays["0"].numpy(), theirs.arrays["0"].numpy(), atol=1e-6)


def test_no_reply_stops_the_round():
    huge = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        huge, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    )

    def spoil(node, content):
        if node < 3:
            data = [b"", huge.getvalue(), content["arrays"]["0"].data[:-1]][node]
            content["arrays"]["0"] = Array("float32", (64, 10), "numpy.ndarray", data)
        if node in (3, 4):
            del content["arrays" if node == 3 else "metrics"]
        if node in (5, 6):
            content["metrics"]["num-examples" if node == 5 else "loss"] = [1, 2]
        return Error(1, "down") if node == 7 else content

    reports = []
    start(RobustStrategy("median", on_round=reports.append), Grid({}, spoil), 1)
    assert list(reports[0].rejected) == [0, 1, 2, 3] and list(reports[0].dropped_metrics) == [
        4,
        5,
        6,
    ]
    assert len(reports[0].influence) == 11


@pytest.mark.parametrize(
    ("rule", "f", "bad"), [("krum", 1, 10), ("median", None, 12), ("bulyan", 3, 0)]
)
def test_with_too_few_updates_the_model_stays(rule, f, bad):
    with pytest.warns(phalanx.PhalanxWarning, match="stays as it was"):
        result = start(RobustStrategy(rule, f=f), Grid(dict.fromkeys(range(bad), "nan")), 1)
    assert not result.arrays["0"].numpy().any()
    assert result.train_metrics_clientapp[1]["phalanx/skipped"] == 1


def test_random_stages_get_a_secret_seed():
    def weights(**options):
        return start(RobustStrategy("bucketing+median", **options), Grid({}), 1).arrays["0"].data

    assert weights() != weights() and weights(seed=1) == weights(seed=1)


def test_mistakes_show_before_the_first_round():
    for rule, f, message in [
        ("krum", None, "needs f"),
        ("krum", 1.5, "fraction"),
        ("fltrust", 1, "reference="),
    ]:
        with pytest.raises(phalanx.PhalanxError, match=message):
            RobustStrategy(rule, f=f)


def test_a_failing_client_does_not_stop_a_rule_at_its_limit():
    reports, grid = [], Grid({}, lambda node, content: content if node > 1 else Error(1, "down"))
    for f in (2, 5):
        start(RobustStrategy("trimmed_mean", f=f, on_round=reports.append), grid, 1)
    assert [(report.f, report.skipped) for report in reports] == [(2, None), (4, None)]
    with pytest.raises(phalanx.PhalanxError, match="cannot withstand"):
        RobustStrategy("median", f=0.6)
