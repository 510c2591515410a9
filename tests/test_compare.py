"""extras/compare.py, on result files that are written here."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from utils import ROOT, format_rows, make_synthetic_data, write_file

import train
from extras import compare
from support import serialization

TEMPLATE = serialization.load_result(ROOT / "tests/format2/ntxent/result.json")


def write_run(directory, correct, total=100, prefix="/data", settings=None, **changes):
    """A run whose first `correct` clips are correct."""
    rows = [(f"{prefix}/{i}.npy", "a", "a" if i < correct else "b") for i in range(total)]
    write_file(f"{directory}/predictions.csv", format_rows(rows, "name,truth,prediction"))
    scores = dict(top1=100 * correct / total, total=total, total_unseen=total, collapsed=False)
    settings = TEMPLATE["settings"] | (settings or {})
    write_file(f"{directory}/result.json", json.dumps(TEMPLATE | scores | dict(format=3, settings=settings) | changes))


def write_seeds(directory, correct_counts, **changes):
    for seed, correct in enumerate(correct_counts):
        write_run(f"{directory}/seed{seed}", correct, seed=seed, **changes)


def run_compare(capsys, *argv):
    """Each table, as a list of {column: cell}."""
    capsys.readouterr()
    compare.main(list(map(str, argv)))
    tables = []
    for text in capsys.readouterr().out.split("### ")[1:]:
        header, _, *rows = (line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("|"))
        tables.append([dict(zip(header, row, strict=True)) for row in rows])
    return tables


def test_table_has_mean_std_and_only_the_differing_settings(capsys):
    write_seeds("a", [60, 61, 62])
    write_seeds("b", [80, 82, 84], settings=dict(width=7), prefix="/other/machine")
    write_seeds("c", [61, 62, 63], settings=dict(width=9))
    ((a, b, c),) = run_compare(capsys, "a", "b", "c", "a")
    assert list(a)[:4] == ["Run", "width", "Seeds", "Top-1"]
    assert (a["Top-1"], b["Top-1"], b["width"]) == ("61.0 ± 1.0", "82.0 ± 2.0", "7")
    assert b["Difference"].startswith("+21.0, significant (")
    assert c["Difference"].startswith("+1.0, within noise")


def test_settings_that_follow_from_the_large_datasets_recipe_are_omitted(capsys):
    recipes = dict(sgn=train.TUNED_LARGE, sgn_sha=replace(train.TUNED_LARGE, lr=0.5), conmlp=train.TUNED_MLP)
    for method, recipe in recipes.items():
        write_run(method, 60, settings=dict(method=method, loss="ce", recipe_name="tuned", recipe=asdict(recipe)))
    assert list(run_compare(capsys, *recipes)[0][0])[:4] == ["Run", "method", "lr", "Seeds"]


def test_spread_over_seeds_makes_a_difference_insignificant(capsys):
    write_seeds("a", [40, 60, 80])
    write_seeds("b", [55, 75, 95], settings=dict(width=7))
    assert "+15.0, within noise" in run_compare(capsys, "a", "b")[0][1]["Difference"]
    assert "seed noise is not measured" in run_compare(capsys, "a/seed1", "b/seed1")[0][1]["Difference"]


def test_edited_source_and_repeated_seeds_start_new_rows(capsys):
    write_run("a0", 60, seed=0, source_hash="aaaa")
    write_run("a1", 62, seed=1, source_hash="aaaa")
    write_run("edited", 70, seed=2, source_hash="bbbb", source_edited=True)
    write_run("repeated", 50, seed=0, source_hash="aaaa")
    write_run("old", 40, seed=3)
    (rows,) = run_compare(capsys, "a0", "edited", "a1", "repeated", "old")
    expected = [("aaaa", "61.0 ± 1.4"), ("bbbb (edited)", "70.0"), ("aaaa", "50.0"), ("-", "40.0")]
    assert [(row["source"], row["Top-1"]) for row in rows] == expected


def test_validation_and_test_scores_are_in_separate_tables(capsys):
    write_run("a", 60)
    write_run("b", 90, scored="validation", seed=1)
    assert [[row["Top-1"] for row in table] for table in run_compare(capsys, "a", "b")] == [["60.0"], ["90.0"]]


def test_runs_on_other_clips_are_neither_averaged_nor_tested(capsys):
    write_run("a", 60)
    write_run("b", 90, seed=1)
    write_file("b/predictions.csv", Path("b/predictions.csv").read_text().replace("/7.npy", "/new.npy"))
    assert run_compare(capsys, "a", "b")[0][1]["Difference"] == "not comparable: scored on other clips"


def test_folds_are_averaged_and_an_incomplete_seed_is_kept_apart(capsys):
    for seed, fold, correct, total in [(0, 1, 10, 10), (0, 2, 15, 30), (1, 1, 0, 10)]:
        write_run(f"a/seed{seed}-fold{fold}", correct, total, f"/data/{fold}", seed=seed, fold=fold)
    assert [table[0]["Top-1"] for table in run_compare(capsys, "a")] == ["75.0", "0.0"]
    outcomes = compare.load_outcomes([Path("a/seed0-fold1"), Path("a/seed0-fold2")])
    assert sum(is_correct * weight for is_correct, weight in outcomes.values()) == pytest.approx(0.75)


def test_real_experiment_matches_its_summary(capsys):
    options = dict(method="conmlp", loss="ce", width=8, data=make_synthetic_data(folds=2), overrides=dict(steps=2))
    summary = train.run_experiment(train.TrainConfig(**options, runtime=train.RuntimeConfig("cpu", "a")), 2)
    ((row,),) = run_compare(capsys, "a")
    assert row["Top-1"] == f"{summary['top1']:.1f} ± {summary['std_over_seeds']:.1f}"
    ((group,),) = compare.load_groups([Path("a")]).values()
    assert [len(outcomes) for outcomes in group.outcomes] == [15, 15]


def test_results_of_formats_1_and_2_open(capsys):
    ((old, new),) = run_compare(capsys, ROOT / "tests/format1/ntxent", ROOT / "tests/format2/ntxent")
    assert (old["Top-1"], new["Top-1"]) == ("33.6", "46.4")
    assert (old["optimizer"], new["optimizer"]) == ("adamw", "muon")
    assert "parents" not in old
    assert new["Difference"] == "+12.8, not tested: no predictions.csv"


def test_run_without_a_score_is_refused():
    write_file("a/result.json", json.dumps(TEMPLATE | dict(format=3, total=0)))
    with pytest.raises(ValueError, match="result.json: expected a training run with a score"):
        compare.main(["a"])


def test_plot_overlays_every_run():
    pytest.importorskip("matplotlib")
    from extras.plotting import plt

    write_seeds("a", [60, 62], curves=dict(train=[3, 2]))
    write_seeds("b", [70], curves=dict(train=[3, 1]), settings=dict(width=7))
    compare.main(["a", "b", "--plot", "plot.png"])
    loss, scores = plt.gcf().axes
    expected = [("C0", [3, 2]), ("C0", [3, 2]), ("C1", [3, 1])]
    assert [(line.get_color(), list(line.get_ydata())) for line in loss.lines] == expected
    assert [list(line.get_ydata()) for line in scores.lines] == [[60, 62], [70]]
    assert Path("plot.png").exists()


@pytest.mark.parametrize("t,degrees_of_freedom", [(12.706, 1), (4.303, 2), (2.228, 10), (1.960, 50_000)])
def test_t_tail_matches_the_critical_values(t, degrees_of_freedom):
    assert compare.compute_t_tail(t, degrees_of_freedom) == pytest.approx(0.05, abs=5e-4)


def test_one_seed_gives_mcnemars_test():
    a, b = np.zeros((2, 1, 1000))
    a[0, :20], b[0, 20:28] = 1, 1
    # The exact binomial test of 20 against 8 gives 0.0357.
    assert compare.compute_p_value(a, b, np.full(1000, 0.001)) == pytest.approx(0.0357, abs=0.003)


@pytest.mark.parametrize("effect,low,high", [(0, 0, 0.07), (0.8, 0.7, 1)])
def test_false_positive_rate_and_power_with_noisy_seeds(effect, low, high):
    rng, rejections = np.random.default_rng(0), []
    for _ in range(150):
        easiness = rng.normal(1, 1, 400)
        a, b = (easiness + shift + rng.normal(0, 0.2, (3, 1)) > rng.normal(0, 0.3, (3, 400)) for shift in (0, effect))
        rejections.append(compare.compute_p_value(a, b, np.full(400, 1 / 400)) < 0.05)
    assert low <= np.mean(rejections) <= high
