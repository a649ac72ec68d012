"""Any Phalanx defence as a Flower strategy. It needs the `flower` extra."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from phalanx._updates.tree import BadUpdateError
from phalanx.errors import PhalanxError, import_extra
from phalanx.flower import _metrics
from phalanx.flower._guard import Guard, RoundReport, decoded, log
from phalanx.flower._metrics import Claim

import_extra("flwr", "flower")

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import FitIns, Parameters, ndarrays_to_parameters
from flwr.server import strategy as legacy
from flwr.serverapp import Grid, strategy

__all__ = ["LegacyRobustStrategy", "RobustStrategy", "RoundReport"]


class _Robust:
    def __init__(
        self,
        rule: Any,
        f: float | None = None,
        *,
        reference: Callable[[int, Any], Any] | None = None,
        on_round: Callable[[RoundReport], object] | None = None,
        seed: int | None = None,
        state: dict[str, Any] | None = None,
        max_count_ratio: float = 100.0,
        model: Any = None,
        root_data: Any = None,
        objective: Any = "classification",
        **options: Any,
    ) -> None:
        """
        Args:
            rule: A spec such as "nnm+trimmed_mean", a rule object, or a chain.
            f: How many bad replies to withstand: a count, or a fraction of the replies.
            reference: For `fltrust` and `monna`, a function from the round and the global model
                to that model after training on the server's own data.
            on_round: Called with a `RoundReport` after each round of training.
            seed: For random stages. By default it is secret, so that clients cannot predict them.
            state: The `.state` of an earlier strategy, to go on from.
            max_count_ratio: A count of examples above this many times the median is not believed.
            model, root_data, objective: For rules that need them, as `phalanx.aggregate` takes
                them. The module's weights are replaced by the global model's, and left unchanged.
            options: Those of Flower's FedAvg.
        """
        if not max_count_ratio >= 1:
            raise PhalanxError(f"max_count_ratio must be 1 or more, not {max_count_ratio!r}.")
        supplies = {"model": model, "root_data": root_data, "objective": objective}
        self._guard = Guard(rule, f, seed, reference is not None, on_round, supplies)
        self._guard.state, self._reference, self._ratio = state, reference, max_count_ratio
        self._sent: Any = None
        super().__init__(**options)

    @property
    def state(self) -> dict[str, Any] | None:
        """The defence's state, for `phalanx.save_state`."""
        return self._guard.state

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._guard.defence)!r}, f={self._guard.f})"

    def _play(
        self,
        number: int,
        updates: Mapping[Hashable, Any],
        claims: Mapping[Hashable, Claim],
        reference: Any,
    ) -> tuple[Any, dict[Hashable, Claim], dict[str, int]]:
        """The new model or None, the accepted clients' sound metrics, and the round's counts."""
        if isinstance(self._sent, BadUpdateError):
            raise PhalanxError(f"The global model is not usable: {self._sent}.")
        if self._sent is None:
            log.warning("No model was sent out, so the rule sees whole models, not changes.")
        weights = _metrics.weights(claims, self._ratio)
        model, facts = self._guard.play(updates, self._sent, weights, reference)
        accepted = {key: claim for key, claim in claims.items() if key not in facts["rejected"]}
        kept, dropped = _metrics.screen(accepted, self._ratio)
        report = RoundReport(round=number, dropped_metrics=dropped, **facts)
        return model, kept, self._guard.publish(report)


class RobustStrategy(_Robust, strategy.FedAvg):
    """Replaces `flwr.serverapp.strategy.FedAvg`, and takes its options.

    The rule sees each reply's difference from the model that was sent out. A bad update is set
    aside, odd metrics are dropped, and with too few updates left the model stays as it was.
    `reference` gets an `ArrayRecord`, and returns one or a state dict.
    """

    def summary(self) -> None:
        log.info("\t├──> Defence: %r", self)
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._sent = _arrays(arrays)
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._guard.asked = len(messages)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        contents = _contents(replies)
        if not contents and not self.fraction_train:
            return None, None
        updates: dict[Hashable, Any] = {}
        for node, content in contents.items():
            record = _only(content.array_records, self.arrayrecord_key)
            fault = BadUpdateError("the reply does not hold one ArrayRecord")
            updates[node] = fault if record is None else _arrays(record)
        reference = None
        if self._reference is not None and self._sent is not None:
            reference = self._reference(server_round, _record(self._sent))
            reference = _arrays(reference) if isinstance(reference, ArrayRecord) else reference
        model, kept, counts = self._play(server_round, updates, self._claims(contents), reference)
        model = self._sent if model is None else model
        found = self._combined(self.train_metrics_aggr_fn, kept, counts)
        return None if model is None else _record(model), found

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        kept, dropped = _metrics.screen(self._claims(_contents(replies)), self._ratio)
        if not kept and not dropped:
            return None
        counts = {"phalanx/dropped_metrics": len(dropped)}
        return self._combined(self.evaluate_metrics_aggr_fn, kept, counts)

    def _claims(self, contents: Mapping[Hashable, RecordDict]) -> dict[Hashable, Claim]:
        claims = {}
        for node, content in contents.items():
            records = content.metric_records
            counted = {name: own for name, own in records.items() if self.weighted_by_key in own}
            values = dict(_only(counted, "metrics") or {})
            claims[node] = Claim(values.pop(self.weighted_by_key, None), values)
        return claims

    def _combined(
        self, combine: Any, kept: Mapping[Hashable, Claim], counts: Mapping[str, int]
    ) -> MetricRecord:
        key = self.weighted_by_key
        records = [
            RecordDict({"metrics": MetricRecord({**claim.metrics, key: claim.rows})})
            for claim in kept.values()
        ]
        return MetricRecord({**(combine(records, key) if records else {}), **counts})


class LegacyRobustStrategy(_Robust, legacy.FedAvg):
    """Replaces `flwr.server.strategy.FedAvg`, as `RobustStrategy` replaces the newer one.
    `reference` gets a list of NumPy arrays, and returns one."""

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: Any
    ) -> list[tuple[Any, FitIns]]:
        self._sent = _tensors(parameters)
        instructions = super().configure_fit(server_round, parameters, client_manager)
        self._guard.asked = len(instructions)
        return instructions

    def aggregate_fit(
        self, server_round: int, results: list[Any], failures: list[Any]
    ) -> tuple[Parameters | None, dict[str, Any]]:
        if failures and not self.accept_failures:
            return None, {}
        updates = {client.cid: _tensors(result.parameters) for client, result in results}
        claims = {client.cid: Claim(r.num_examples, r.metrics or {}) for client, r in results}
        reference = None
        if self._reference is not None and self._sent is not None:
            reference = self._reference(server_round, [array.copy() for array in self._sent])
        model, kept, counts = self._play(server_round, updates, claims, reference)
        combine = self.fit_metrics_aggregation_fn
        sound: Any = [tuple(claim) for claim in kept.values()]
        found = combine(sound) if combine and sound else {}
        return None if model is None else ndarrays_to_parameters(model), {**found, **counts}

    def aggregate_evaluate(
        self, server_round: int, results: list[Any], failures: list[Any]
    ) -> tuple[float | None, dict[str, Any]]:
        claims = {
            client.cid: Claim(result.num_examples, result.metrics or {})
            for client, result in results
            if _metrics.is_number(result.loss)
        }
        kept, dropped = _metrics.screen(claims, self._ratio)
        sound = [
            (client, replace(result, metrics=kept[client.cid].metrics))
            for client, result in results
            if client.cid in kept
        ]
        loss, found = super().aggregate_evaluate(server_round, sound, failures)
        return loss, {**found, "phalanx/dropped_metrics": len(dropped) + len(results) - len(claims)}


def _contents(replies: Iterable[Message]) -> dict[Hashable, RecordDict]:
    """Each node's first reply, leaving out errors."""
    contents: dict[Hashable, RecordDict] = {}
    for reply in replies:
        node = reply.metadata.src_node_id
        if reply.has_error():
            log.info("Node %s replied with an error: %.200r", node, reply.error.reason)
        else:
            contents.setdefault(node, reply.content)
    return dict(sorted(contents.items()))


def _only(records: Mapping[str, Any], name: str) -> Any:
    """The record of that name, or else the only one."""
    return next(iter(records.values())) if len(records) == 1 else records.get(name)


def _arrays(record: ArrayRecord) -> Any:
    return decoded((name, array.data) for name, array in record.items())


def _record(model: Mapping[str, Any]) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in model.items()})


def _tensors(parameters: Parameters) -> Any:
    found = decoded(enumerate(parameters.tensors))
    return list(found.values()) if isinstance(found, dict) else found
