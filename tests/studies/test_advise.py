import csv
import hashlib
from dataclasses import replace

import numpy as np
import pytest

import phalanx
from phalanx._studies.advice.contest import Contest
from phalanx._studies.audit import suite
from phalanx._studies.report.advice import _csv
from phalanx.rules import Median, Step
from support import pins

RNG = np.random.default_rng(0)
Y = np.arange(900) % 3
X = (RNG.normal(size=(900, 6)) + 3 * np.eye(6)[Y]).astype("f4")
SETTING = {"data": (X, Y), "model": "linear", "clients": 10, "rounds": 6, "partition": "iid"}
QUICK = SETTING | {"lr": 0.5, "attack": "ipm(epsilon=20)", "budget": 2, "confirm": 2}
pytestmark = [
    pytest.mark.filterwarnings("ignore::phalanx.PhalanxWarning"),
    pytest.mark.usefixtures("undrawn"),
]


def by_rule(advice):
    return {entry["rule"]: entry for entry in advice.ranking}


def test_the_figures_are_those_of_plain_runs_on_fresh_seeds():
    advice = phalanx.advise(**QUICK, rule=["mean", "median"], byzantine=[1, 3])

    def score(**settings):
        return np.mean(
            [phalanx.run(**SETTING, lr=0.5, seed=k, **settings).accuracy for k in (1, 2)]
        )

    assert advice.baseline == pytest.approx(score())
    for entry in advice.ranking:
        assert entry["clean"] == pytest.approx(score(rule=entry["rule"]))
        for count, attack in entry["worst_attacks"].items():
            expected = score(rule=entry["rule"], attack=attack, byzantine=count)
            assert entry["attacked"][count] == pytest.approx(expected)
    assert [(e["rule"], e["withstands"]) for e in advice.ranking] == [("median", 3), ("mean", 0)]
    assert by_rule(advice)["mean"]["attacked"].keys() == {1, 3}
    assert (advice.recommended, advice.suite) == ("median", suite.VERSION)


def test_a_defence_that_has_lost_is_dropped_and_none_may_stand():
    advice = phalanx.advise(**QUICK, rule="mean", strict=True)
    assert advice.counts == [1, 2, 3, 4]
    assert list(advice.ranking[0]["attacked"]) == [1]
    assert (advice.recommended, advice.deploy, advice.gate) == (None, [], ["No defence stands."])
    assert "None of these defences stands" in str(advice)


@pytest.mark.parametrize(
    ("scores", "withstands", "doubted", "said"),
    [
        ((0.9, 0.9), 3, [], "It withstands 3 of 10"),
        ((0.9, 0.81), 3, [3], "in doubt: they show it for only 1."),
        ((0.81, 0.9), 3, [1], "in doubt: they show it for none."),
        ((0.9, 0.79), 1, [3], "It withstands 1 of 10"),
        ((0.79, 0.5), 0, [1], "none keeps the score. These seeds leave that in doubt for median."),
    ],
)
def test_a_verdict_that_other_seeds_may_reverse_is_said_to_be_in_doubt(
    scores, withstands, doubted, said
):
    advice = phalanx.advise(**QUICK, rule="median", byzantine=[1, 3])
    found = {"attacked": dict(zip((1, 3), scores, strict=True)), "intervals": {1: 0.02, 3: 0.02}}
    ranking = [advice.ranking[0] | found | {"withstands": withstands}]
    recommended = "median" if withstands else None
    advice = replace(advice, ranking=ranking, threshold=0.8, recommended=recommended)
    assert advice.to_dict()["in_doubt"] == {"median": doubted}
    text = " ".join(str(advice).split())
    assert said in text
    assert text.count("0.020 ?") == len(doubted)
    assert (f"median {withstands} ?" in text) == ("they show" in said)
    rows = csv.DictReader(_csv(advice).splitlines())
    assert [int(row["byzantine"]) for row in rows if row["in_doubt"] == "True"] == doubted


def test_a_count_is_withstood_only_with_every_smaller_one():
    class Odd(Median):
        needs_f = True

        def reduce(self, stack, f):
            return stack.mean() if f == 2 else stack.median()

    (entry,) = phalanx.advise(**QUICK, rule=Odd(), byzantine=[1, 2, 3]).ranking
    assert entry["attacked"][3] > 0.85 > entry["attacked"][2]
    assert entry["withstands"] == 1


def test_a_rule_that_cannot_take_a_count_or_raises_loses_there():
    class Brittle(Median):
        def reduce(self, stack, f):
            assert stack.norms().max() < 10 * np.median(stack.norms()), "too long"
            return stack.median()

    advice = phalanx.advise(**QUICK, rule=["bulyan", Brittle()], byzantine=[1, 3], tolerance=0.2)
    bulyan, brittle = advice.ranking
    assert (bulyan["withstands"], brittle["withstands"]) == (1, 0)
    assert "4f + 3" in bulyan["faults"][3]
    assert "too long" in brittle["faults"][1]
    assert "n/a" in str(advice)


def test_defences_are_ranked_apart_and_the_least_demanding_of_equals_is_recommended():
    rules = ["fltrust", "momentum(beta=0.1)+median", "median"]
    advice = phalanx.advise(**QUICK, rule=rules, byzantine=1, tolerance=0.2)
    assert [e["needs"] for e in advice.ranking] == ["nothing", "changed clients", "clean data"]
    assert str(advice).count("Defences that need") == 3
    assert advice.recommended == "median"


@pytest.mark.parametrize(
    "targets", [{}, {"data": (X, X[:, 0]), "objective": "regression"}], ids=["classes", "numbers"]
)
def test_the_lines_to_deploy_run(targets):
    pytest.importorskip("flwr")
    settings = QUICK | targets | {"rule": "momentum(beta=0.1)+median", "tolerance": 0.2}
    advice = phalanx.advise(**settings, byzantine=2)
    names = {"phalanx": phalanx, "labels": settings["data"][1]}
    exec("\n".join(advice.deploy), names)
    assert isinstance(names["client"], phalanx.Client)
    assert isinstance(names["strategy"], phalanx.flower.RobustStrategy)


def test_nothing_is_advised_where_nothing_is_learned():
    advice = phalanx.advise(**QUICK | {"data": (X, RNG.permutation(Y))}, rule="median")
    assert (advice.recommended, advice.has_learned) == (None, False)
    assert "constant answer" in str(advice)


def test_every_defence_tries_the_same_rates_and_the_folder_repeats_it(tmp_path, cli):
    np.savez(tmp_path / "rows.npz", x=X, y=Y)
    out = tmp_path / "out"
    flags = ["--budget", 2, "--confirm", 2, "--out", out, "--json"]
    setting = ["--data", tmp_path / "rows.npz", "--rounds", 3, "--clients", 5, "--byzantine", 1]
    first = cli("advise", *setting, "--rule", "median", "--rule", "cge", *flags).json
    assert (first["config"]["partition"], first["config"]["model"]) == ("dirichlet", "linear")
    rates = phalanx.load_results(out).groupby("rule").lr.agg(frozenset)
    assert set(rates) == {frozenset({0.03, 0.1, 0.3})}
    again = cli("advise", out / "reproduce.toml", *flags).json
    assert (again["computed"], again["ranking"]) == (0, first["ranking"])
    page = (out / "report.html").read_text()
    (out / "report.html").unlink()
    assert cli("report", out, "--json").json["ranking"] == first["ranking"]
    assert (out / "report.html").read_text() == page
    with (out / "table.csv").open() as file:
        assert [row["byzantine"] for row in csv.DictReader(file)] == ["0", "1"] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"byzantine": [0, 2]}, "needs attackers"),
        ({"confirm": 0}, "fresh seeds"),
        ({"goal": "backdoor"}, "use audit"),
        ({"tolerance": -1}, "tolerance"),
        ({"seed": [0, 1]}, "one value for each"),
        ({"rule": "bulyan", "byzantine": 4}, "4f"),
        ({"rule": "medain"}, "Did you mean"),
        ({"attack": "label_flip(1, 10)"}, "classes are 0 to 2"),
    ],
)
def test_mistakes_are_refused(settings, message):
    with pytest.raises(phalanx.PhalanxError, match=message):
        phalanx.advise(**QUICK | settings)


def test_the_suite_changes_only_with_its_version():
    certain, families = suite.attack_suite("accuracy", True)
    revisions = [(name, pins.revision(name)) for name in pins.names() if "attacks/" in name]
    content = repr((certain, families, suite.attack_suite("backdoor", True), revisions))
    assert {2: "697917a05363"}[suite.VERSION] == hashlib.sha256(content.encode()).hexdigest()[:12]


@pytest.mark.slow
def test_a_defence_that_the_scout_beat_must_still_race_to_stand(monkeypatch):
    scout = Contest.scout
    monkeypatch.setattr(
        Contest, "scout", lambda self, defences, _: scout(self, defences, lambda run: False)
    )
    attacks = set()
    play = Contest.play

    def watched(self, step, plans):
        attacks.update(str(plan.attack) for plan in plans)
        play(self, step, plans)

    monkeypatch.setattr(Contest, "play", watched)
    settings = SETTING | {"clients": 4, "rounds": 3, "lr": 0.5, "confirm": 1, "tolerance": 0.3}
    assert phalanx.advise(**settings, rule="mean").recommended is None
    assert attacks == {"none", "lookahead", "adaptive"}
    assert phalanx.advise(**settings, rule="median").recommended == "median"
    assert {"sign_flip", "rare_class"} < attacks


@pytest.mark.slow
@pytest.mark.parametrize(("weak_at", "withstands"), [({2}, 1), ({1, 2}, 0), (set(), 2)])
def test_the_count_that_is_withstood_has_met_the_whole_suite(weak_at, withstands):
    class Uneven(Median):
        """The scout beats it at f = 3. Below that, only a rejected update can harm it."""

        needs_f = True

        def step(self, stack, state, round):
            f = round.f + len(round.rejected)
            if round.rejected:
                return Step(-stack.median() if f in weak_at else stack.median())
            return Step(stack.mean() if f == 3 else stack.median())

    settings = SETTING | {"rounds": 3, "lr": 0.5, "confirm": 2, "tolerance": 0.3}
    (entry,) = phalanx.advise(**settings, rule=Uneven()).ranking
    assert entry["withstands"] == withstands
    assert max(entry["attacked"]) == withstands + 1
    assert (entry["worst_attacks"][withstands + 1] == "nonfinite") == bool(weak_at)


@pytest.mark.slow
def test_a_race_cannot_make_a_confirmed_figure_kinder(monkeypatch):
    def figures(finalists_after_race):
        def race(self, places):
            for defence, plan in places.items():
                defence.raced_at.add(plan.byzantine)
                defence.finalists = finalists_after_race(defence.finalists)

        monkeypatch.setattr(Contest, "race", race)
        settings = SETTING | {"rounds": 3, "lr": 0.5, "confirm": 2, "tolerance": 0.3}
        (entry,) = phalanx.advise(**settings, rule="median").ranking
        return entry["attacked"], entry["worst_attacks"]

    scout = Contest.scout
    monkeypatch.setattr(
        Contest, "scout", lambda self, defences, _: scout(self, defences, lambda run: False)
    )
    kept = figures(lambda finalists: finalists)
    assert set(kept[1].values()) != {"none"}
    assert figures(lambda finalists: []) == kept


@pytest.mark.slow
def test_the_race_finds_what_a_whole_audit_finds_on_any_workers():
    settings = SETTING | {"rounds": 24, "lr": 0.3, "partition": "dirichlet(alpha=0.5)"}
    settings |= {"rule": "geometric_median", "byzantine": 2, "confirm": 2}
    (entry,) = phalanx.advise(**settings).ranking
    assert entry["attacked"][2] <= phalanx.audit(**settings).confirmed["accuracy"] + 0.03
    assert phalanx.advise(**settings, workers=2).ranking == [entry]


@pytest.mark.slow
@pytest.mark.parametrize(
    "situation",
    [
        {"protocol": "gossip(graph='regular(6)')"},
        {"protocol": "fedbuff(size=7)"},
        {"privacy": "gaussian(clip=1, epsilon=1000)"},
        {"weighted": True},
        {"data": (X, X[:, 0]), "objective": "regression"},
    ],
    ids=lambda situation: str([*situation.values()][-1]),
)
def test_the_shortlist_suits_the_situation(situation):
    advice = phalanx.advise(**SETTING | situation, byzantine=1, budget=2, confirm=1)
    assert [entry["faults"] for entry in advice.ranking] == [{}] * len(advice.ranking)
    assert all(entry["attacked"] for entry in advice.ranking)
    assert not phalanx.compare(**SETTING | situation, byzantine=1).failed
