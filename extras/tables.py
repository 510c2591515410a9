"""Rerun the experiments of both papers, and ours, on any dataset, and write them as Markdown.

    python extras/tables.py --dataset ntu60 --split xview          every table, at the papers' schedules
    python extras/tables.py --dataset ucla --short sgn heads       two of them, at a laptop's
    python extras/tables.py --dataset ucla --short --no-run        only write what is finished

Each cell is one run, in a directory named after its options. A finished run is reused until the data or the source
changes, an interrupted one resumes, and a missing or failed one reads "not run". Start the same command several
times to share the runs among processes (not on Windows, which has no lock).
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import conmlp
import data
from extras import runner as experiments
from extras.runner import ExperimentRunner, Options, Result, Row, format_mean_std, format_table
from support import console, serialization, speed
from support.config import DataConfig

SGN: Options = dict(method="sgn", recipe="paper")
SHA: Options = dict(method="sgn_sha", recipe="paper")
MLP: Options = dict(method="conmlp", loss="ntxent", recipe="paper")
TUNED_SHA, TUNED_MLP = SHA | dict(recipe="tuned"), MLP | dict(recipe="tuned")
SHORT_MLP_STEPS = 500  # a tenth of the paper's
# A part of the recipe for large datasets, or a candidate for it -> its field, and the values with and without it.
ABLATIONS = {
    "Tubelets of 3 samples": ("tubelet", 3, 1),
    "Interpolation": ("interpolate", True, False),
    "Sampling by motion": ("motion_sampling", 0.8, 0.0),
    "Unit bones": ("bones", True, False),
    "Distances": ("distances", 25, 0),
    "Deviation": ("deviation", True, False),
    "Decaying augmentation": ("augment_decay", 0.6, 0.0),
    "Outliers": ("outlier_prob", 0.1, 0.0),
    "Joint offsets": ("joint_offset", 0.07, 0.0),
    "Dropout": ("dropout", 0.2, 0.0),
}
TOKEN_OPTIONS = dict(frames=6, views=2, mirror_views=True, trim_idle=False, full_offset_epochs=0)  # at any dataset size
# A Plackett-Burman design: 12 runs of up to 11 factors, in which any two factors are uncorrelated.
DESIGN_ROW = [True, True, False, True, True, True, False, False, False, True, False]
DESIGN = [DESIGN_ROW[shift:] + DESIGN_ROW[:shift] for shift in range(11)] + [[False] * 11]

# Top-1 as the papers report it, in the order of REPORTED_SPLITS.
REPORTED_SPLITS = ["ntu60 xview", "ntu60 xsub", "ntu120 xset", "ntu120 xsub", "ucla xview"]
REPORTED: dict[str, tuple[float, ...]] = {
    "sgn": (94.5, 89.0, 81.5, 79.2, 92.5),
    "sgn_sha": (92.6, 87.5, 87.1, 78.5, 92.6),
    "conmlp ce": (94.5, 63.2, 76.2, 86.5),
    "conmlp ntxent": (96.9, 75.4, 77.2, 76.4),
    "conmlp supcon": (96.9, 75.1, 87.2, 77.8),
    "resnet50 ce": (91.4, 64.4, 75.4, 75.3),
    "resnet50 ntxent": (92.2, 64.8, 62.5, 73.9),
    "resnet50 supcon": (93.0, 73.9, 75.7, 87.5),
}
SCORE_COLUMNS = dict(top1="Top-1", top1_unseen="Unseen", top1_knn="kNN", top1_untrained="Untrained probe")
PROBE_KEYS = "top1_knn", "top1_untrained"


def get_reported(name: str) -> dict[str, float]:
    return dict(zip(REPORTED_SPLITS, REPORTED[name], strict=False))


def format_reported(runner: ExperimentRunner, name: str) -> Row:
    """The paper's figure for this split; failing that, for NTU60 xview."""
    return {"Reported": get_reported(name).get(runner.name, f"{REPORTED[name][0]} (NTU60 xview)")}


def format_scores(results: list[Result], *extra_keys: str) -> Row:
    """The schedule, top-1 with and without duplicate clips, and a cell for each extra key of result.json."""
    first = next(filter(None, results), {})
    steps = f"{first['steps']['train']:,} x {first['settings']['recipe']['batch_size']}" if "steps" in first else "-"
    scores = {SCORE_COLUMNS[key]: format_mean_std(results, key) for key in ("top1", "top1_unseen", *extra_keys)}
    return {"Steps x batch": steps, **scores}


# ---------------------------------------------------------------------------------------------
# SGN-SHA's tables


def make_sgn_table(runner: ExperimentRunner) -> str:
    results = {options["method"]: runner.run_seeds(options) for options in (SHA, SGN)}
    rows = [{"Method": name} | format_scores(seeds) | format_reported(runner, name) for name, seeds in results.items()]
    return format_table("SGN against SGN-SHA (Tables 1-2, section 4.6)", rows)


def make_heads_table(runner: ExperimentRunner) -> str:
    reported = [(92.6, 0.32, 62), (94.3, 0.95, 290), (94.3, 2.36, 770), (94.4, 4.65, 1620), (94.5, 8.03, 2920)]
    rows = []
    for heads, (top1, params, macs) in enumerate(reported, start=1):
        result = runner.get_or_run(runner.shorten(SHA | dict(heads=heads), epochs=40))
        size = f"{result['params'] / 1e6:.2f} M, {result['macs'] / 1e6:.0f} M" if result else "not run"
        costs = {"Parameters, MACs": size, "Reported (NTU60 xview)": f"{top1}; {params} M, {macs:,} M"}
        rows.append({"Heads": heads} | format_scores([result]) | costs)
    return format_table("Attention heads (Table 3)", rows)


def make_confusion_tables(runner: ExperimentRunner) -> str:
    tables = []
    for options in (SGN, SHA):
        result, rows = runner.get_or_run(options) or {}, list[Row]()
        for label, counts in enumerate(result.get("confusion", [])):
            accuracy = f"{100 * counts[label] / sum(counts):.0f}" if sum(counts) else "-"
            cells = {str(number): count or "" for number, count in enumerate(counts, start=1)}
            rows.append({"True class": f"{label + 1} {result['classes'][label]}", "%": accuracy, **cells})
        title = f"Confusion matrix of {options['method']}, seed 0 (Fig. 3)"
        tables.append(format_table(title, rows or [{"True class": "not run"}]))
    return "\n".join(tables)


# ---------------------------------------------------------------------------------------------
# ConMLP's tables


def make_losses_table(runner: ExperimentRunner) -> str:
    rows = []
    for method, short in dict(conmlp=dict(steps=SHORT_MLP_STEPS), resnet50=dict(steps=200, batch_size=32)).items():
        for loss in ("ce", "ntxent", "supcon"):
            options = runner.shorten(MLP | dict(method=method, loss=loss), **short)
            results = runner.run_seeds(options, all_seeds=method == "conmlp" or not runner.short)
            scores = format_scores(results, "top1_untrained") | format_reported(runner, f"{method} {loss}")
            rows.append({"Encoder": method, "Loss": loss} | scores)
    return format_table("Encoders and losses (Tables 2-4)", rows)


# Option: (title, the recipe's value, {value: reported top-1}).
SWEEPS: dict[str, tuple[str, object, dict[object, object]]] = {
    "lr": ("Learning rate (Table 5)", 0.001, {0.0001: 28.1, 0.001: 96.9, 0.005: 95.3, 0.01: 90.6, 0.1: 88.3}),
    "temperature": ("Temperature (Table 6)", 0.07, {0.01: 89.8, 0.04: 95.3, 0.07: 96.9, 0.1: 95.3, 0.5: 92.2}),
    "steps": ("Steps (Table 7)", 5000, {1000: 85.2, 2000: 93.8, 3000: 96.1, 4000: 96.1, 5000: 96.9}),
    "width": ("Width (Table 8)", 256, {16: 13.3, 32: 17.2, 64: 71.1, 128: 93.0, 256: 96.9}),
    "schedule": ("Schedule (section 4.5)", "cosine", {"cosine": 96.9, "constant": '"no significant influence"'}),
}


def make_sweep_table(name: str, runner: ExperimentRunner) -> str:
    title, default, reported = SWEEPS[name]
    rows = []
    for value, top1 in reported.items():
        options = MLP if name == "steps" else runner.shorten(MLP, steps=SHORT_MLP_STEPS)
        if value != default:  # the default is one run, which all sweeps share
            options = options | {name: value}
        # The paper's claim about the schedule is one of significance, which takes several seeds to check.
        scores = format_scores(runner.run_seeds(options, all_seeds=name == "schedule"), "top1_knn")
        rows.append({f"--{name}": value} | scores | {"Reported (NTU60 xview)": top1})
    return format_table(title, rows)


def make_cost_table(runner: ExperimentRunner) -> str:
    mlp, resnet, rows = conmlp.ConMLP(120).costs(), conmlp.ResNet50(120).costs(), []
    for name, layers, reported_params, reported_flops in [
        ("MLP encoder + head", mlp[:-1] + conmlp.ProjectionHead(256).costs(), 11.62, 23.24),
        ("MLP classifier", mlp[-1:], 0.03, 0.06),
        ("ResNet50 encoder", resnet[:-1], 23.67, 655.32),
        ("ResNet50 classifier", resnet[-1:], 0.25, 0.50),
    ]:
        params, flops = sum(layer.params for layer in layers), 2 * sum(layer.macs for layer in layers)
        row = {"Part": name, "Parameters (M)": f"{params / 1e6:.2f}", "Reported parameters": reported_params}
        rows.append(row | {"FLOPs (M)": f"{flops / 1e6:.2f}", "Reported FLOPs": reported_flops})
    return format_table("Cost of one NTU120 clip (Tables 1 and 9)", rows)


# ---------------------------------------------------------------------------------------------
# Ours


def make_tuned_table(runner: ExperimentRunner) -> str:
    models = {"ConMLP, NT-Xent": TUNED_MLP, "ConMLP, SupCon": TUNED_MLP | dict(loss="supcon"), "SGN-SHA": TUNED_SHA}
    rows = [{"Model": name} | format_scores(runner.run_seeds(options), *PROBE_KEYS) for name, options in models.items()]
    return format_table("The tuned recipe", rows)


def make_streams_table(runner: ExperimentRunner) -> str:
    members = {stream: TUNED_SHA | dict(stream=stream) for stream in data.STREAMS} | dict(joint=TUNED_SHA)
    results = {stream: runner.run_seeds(options) for stream, options in members.items()}
    results["all four"] = [runner.run_ensemble(list(members.values()), seed) for seed in runner.seeds]
    rows = [{"Stream": stream} | format_scores(seeds) for stream, seeds in results.items()]
    return format_table("Streams of tuned SGN-SHA", rows)


def make_recipes_table(runner: ExperimentRunner) -> str:
    models = {"SGN-SHA": [SHA, TUNED_SHA], "ConMLP, NT-Xent": [runner.shorten(MLP, steps=SHORT_MLP_STEPS), TUNED_MLP]}
    rows = []
    for name, pair in models.items():
        for options in pair:
            rows.append({"Model": name, "Recipe": options["recipe"]} | format_scores([runner.get_or_run(options)]))
    return format_table(f"Paper recipe against tuned, {runner.name}", rows)


def make_ablation_table(runners: dict[str, ExperimentRunner]) -> str:
    """Each part's effect: the mean top-1 of the design's six runs with it, minus that of the six without.

    One half of the training set trains and the other is scored, so no test clip is. The last factor selects the half.
    """
    effects: dict[str, list[float]] = {}
    for name, runner in runners.items():
        results = []
        for seed, (*is_removed, is_second_half) in enumerate(DESIGN):
            options = TUNED_SHA | TOKEN_OPTIONS | dict(steps=300, folds=2, fold=1 + is_second_half)
            for (field, *values), removed in zip(ABLATIONS.values(), is_removed, strict=True):
                options[field] = values[removed]
            results.append(runner.get_or_run(options, seed))
        scores = [result["top1"] for result in results if result]
        if len(scores) == len(DESIGN):
            effects[name] = (np.where(DESIGN, -1, 1).T @ scores / 6).tolist()
    rows = list[Row]()
    for index, part in enumerate(ABLATIONS):
        rows.append({"Part": part})
        rows[-1] |= {name: f"{effects[name][index]:+.1f}" if name in effects else "not run" for name in runners}
        if len(effects) == len(runners) > 1:
            values = [column[index] for column in effects.values()]
            standard_error = np.std(values, ddof=1) / len(values) ** 0.5
            rows[-1]["Mean ± standard error"] = f"{np.mean(values):+.1f} ± {standard_error:.1f}"
    return format_table("Ablation: points of top-1 on half of the training set", rows)


def make_labels_table(runner: ExperimentRunner) -> str:
    rows = list[Row]()
    for fraction in (0.01, 0.1, 1.0):
        scratch = runner.shorten(TUNED_MLP | dict(loss="ce", label_fraction=fraction), steps=1000)
        rows.append({"Labels": f"{fraction:.0%}"})
        for column, options in [
            ("Pre-trained, probed", dict(label_fraction=fraction, probe=TUNED_MLP)),
            ("Pre-trained, fine-tuned", scratch | dict(finetune=TUNED_MLP)),
            ("From scratch", scratch),
        ]:
            results = runner.run_seeds(options, all_seeds=not runner.short)
            rows[-1][column] = f"{format_mean_std(results)} / {format_mean_std(results, 'top1_unseen')}"
    return format_table("Few labels, with tuned ConMLP (top-1 / unseen)", rows)


def make_encoders_table(runner: ExperimentRunner) -> str:
    options = runner.shorten(TUNED_SHA, steps=1000)
    results = {loss: runner.get_or_run(options | dict(loss=loss)) for loss in ("ntxent", "supcon")}
    rows = [{"Loss": loss} | format_scores([result], *PROBE_KEYS) for loss, result in results.items()]
    return format_table("SGN-SHA as a contrastive encoder, tuned", rows)


def make_precision_table(runner: ExperimentRunner) -> str:
    options = runner.shorten(TUNED_SHA, steps=1000)
    results = {name: runner.run_seeds(options | dict(precision=name)) for name in ("bf16", "fp32")}
    rows = [{"--precision": name} | format_scores(seeds) for name, seeds in results.items()]
    return format_table("Precision of training, tuned SGN-SHA", rows)


TABLES: dict[str, Callable[[ExperimentRunner], str]] = dict(
    sgn=make_sgn_table, heads=make_heads_table, confusion=make_confusion_tables, losses=make_losses_table,
    **{name: partial(make_sweep_table, name) for name in SWEEPS}, cost=make_cost_table,
    tuned=make_tuned_table, streams=make_streams_table, recipes=make_recipes_table,
    ablation=lambda runner: make_ablation_table({"Top-1": runner}),
    labels=make_labels_table, encoders=make_encoders_table, precision=make_precision_table,
)  # fmt: skip


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset", choices=[*data.BENCHMARKS, "custom"], default="ucla")
    parser.add_argument("--split")
    parser.add_argument("--data", action="append", metavar="PATH", help="as for train.py; repeat it for several")
    parser.add_argument("--layout", default="", help="as for train.py")
    parser.add_argument("--group", default="", help="as for train.py; it applies to the ablation's folds")
    parser.add_argument("--short", action="store_true", help="shorten the schedules that are too long for a CPU")
    args = experiments.parse_table_args(parser, TABLES, argv)
    data_config = DataConfig(args.dataset, args.split, args.data or (), layout=args.layout, group=args.group)
    runner = ExperimentRunner(data_config, args, args.short)
    for no_run in (args.no_run, True):  # the second pass includes what other processes finished during the first
        runner.no_run = no_run
        sections = [TABLES[name](runner) for name in args.tables or TABLES]

    results = map(serialization.load_result, runner.directory.glob("*/result.json"))
    if args.dataset != "custom" and not all(result["official_split"] for result in results):
        sections.insert(0, "This is not the official split: do not compare these scores with the reported ones.\n")
    title = f"{runner.name}, with shortened schedules" if args.short else runner.name
    page, path = "\n".join([f"## {title}\n", *sections]), runner.directory / f"{'-'.join(args.tables) or 'tables'}.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    serialization.write_atomically(path, lambda output: output.write(page.encode()))
    print(page)
    print(f"written to {path}", file=sys.stderr)
    experiments.exit_on_failure([runner])


if __name__ == "__main__":
    speed.keep_freed_memory()
    with console.exit_on_user_error():
        main()
