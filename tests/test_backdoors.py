"""A backdoor is scored with its own trigger."""

import pytest
import torch

import phalanx
from phalanx._studies.first_keys import first_digest
from phalanx._studies.own_code import digest
from phalanx.attacks import DBA, Attack, BadNets, Step

SETTING = {"model": "linear", "clients": 5, "byzantine": 3, "f": 0, "rounds": 60, "eval_every": 60}
RNG = torch.Generator().manual_seed(0)
Y = torch.arange(600) % 3
X = torch.rand(600, 1, 6, 6, generator=RNG) * 0.3 + 0.2 * (
    torch.arange(6) // 2 == Y[:, None, None, None]
)
SETTING |= {"data": (X[:300], Y[:300]), "test_data": (X[300:], Y[300:])}


def stripe(x, value=1.0):
    x[..., 0, :] = value
    return x


def success(run, stamp, target=0):
    """By hand."""
    predicted = run.model(stamp(X[300:][Y[300:] != target].clone())).argmax(1)
    return (predicted == target).double().mean().item()


class OnlyCorrupts(BadNets):
    def corrupt(self, batch):
        half = len(batch.y) // 2
        batch.x[:half], batch.y[:half] = stripe(batch.x[:half]), self.target
        return batch.x, batch.y


class OnlyTriggers(BadNets):
    target = 2

    def trigger(self, inputs, state):
        return stripe(inputs)


def test_a_subclass_that_overrides_only_corrupt():
    with pytest.warns(phalanx.PhalanxWarning, match=r"Define trigger\(self, inputs, state\)"):
        run = phalanx.run(**SETTING, attack=OnlyCorrupts())
    assert run.backdoor_success == pytest.approx(success(run, stripe), abs=0.01)
    assert run.backdoor_success > 0.9 > 0.6 > success(run, lambda x: BadNets().trigger(x, None))
    assert "overrides corrupt but not trigger" in run.notes[-1]
    # What the first release stored for it was scored with the parent's trigger.
    assert first_digest(OnlyCorrupts(), digest(OnlyCorrupts()), None) is None


def test_a_subclass_that_overrides_only_the_trigger_trains_with_it():
    run = phalanx.run(**SETTING, attack=OnlyTriggers())
    assert run.backdoor_success == success(run, stripe, 2) > 0.9 and not run.notes


def test_a_clean_label_corrupt_gets_no_figure():
    class Clean(BadNets):
        def corrupt(self, batch):
            return stripe(batch.x), batch.y

    with pytest.warns(phalanx.PhalanxWarning, match="Define trigger"):
        assert phalanx.run(**SETTING, attack=Clean()).backdoor_success is None


def test_a_learned_trigger_is_scored_as_it_stands_in_that_round():
    class Fading(Attack):
        target: int = 1

        def craft(self, view):
            return Step(None, {"value": -0.1 * view.index})

        def corrupt(self, batch):
            assert batch.state is None or batch.state["value"] <= 0
            return batch.x, batch.y

        def trigger(self, inputs, state):
            return stripe(inputs, state["value"])

    setting = SETTING | {"rounds": 6, "eval_every": 1, "attack": Fading(stop=4)}
    for record in phalanx.simulate(**setting):
        run, value = type("Run", (), {"model": record.model()}), -0.1 * min(record.round - 1, 3)
        expected = success(run, lambda x, value=value: stripe(x, value), 1)
        assert record.metrics["backdoor_success"] == expected


@pytest.mark.parametrize("helper", [lambda self, x: stripe(x), lambda self, x, size=1: stripe(x)])
def test_a_helper_of_that_name_is_left_alone(helper):
    class Helper(Attack):
        target: int = 1

        def corrupt(self, batch):
            return self.trigger(batch.x), batch.y

    Helper.trigger = helper
    with pytest.warns(phalanx.PhalanxWarning, match="gets no backdoor_success"):
        assert phalanx.run(**SETTING | {"rounds": 1}, attack=Helper()).backdoor_success is None


@pytest.mark.filterwarnings("ignore:Field name")
def test_subclasses_that_use_the_interfaces_names_still_run():
    class Helper(BadNets):
        def trigger(self, x):
            raise AssertionError

    class Fields(BadNets):
        trigger: float = 1.0
        needs: int = 3

    class Needy(phalanx.rules.Mean):
        needs: int = 3

    setting = SETTING | {"rounds": 3}
    plain = phalanx.run(**setting, attack="badnets", rule="mean")
    for attack in (Helper(), Fields()):
        with pytest.warns(phalanx.PhalanxWarning, match="name trigger for something else"):
            run = phalanx.run(**setting, attack=attack, rule=Needy())
        assert run.history[-1]["loss"] == plain.history[-1]["loss"]


def test_a_distributed_backdoor_is_not_scored_with_a_trigger_it_never_trained_on():
    class Striped(DBA):
        def trigger(self, inputs, state):
            return stripe(inputs)

    with pytest.raises(phalanx.PhalanxError, match="override corrupt as well"):
        phalanx.run(**SETTING, attack=Striped())


def test_a_target_outside_the_classes_is_refused():
    with pytest.raises(phalanx.PhalanxError, match="classes are 0 to 2"):
        phalanx.run(**SETTING, attack=OnlyTriggers(target=3))
