"""Compare runs in a Markdown table, and test whether each row differs from the first by more than noise.

    python extras/compare.py runs/baseline runs/edited --plot curves.png

A RUN is an output directory, of one run or of several seeds or folds. Runs with equal settings and source are one row.
Scores of different protocols, such as validation and test, go into separate tables.
"""

import argparse
import csv
import json
import os
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import data
import train
from extras.runner import Row, format_mean_std, format_table
from support import UsageError, console, serialization
from support.config import ResolvedConfig, SkeletonSpec
from support.serialization import Payload
from support.training.checkpoint import flatten_dict

Outcomes = dict[tuple[str, str], tuple[bool, float]]  # (clip name, class name) -> (is correct, weight in the score)


@dataclass
class RunGroup:
    """A row: the runs that differ only in their seed and fold."""

    settings: Payload
    paths: list[Path] = field(default_factory=list)  # the arguments that they came from
    results: dict[int, list[Payload]] = field(default_factory=dict)  # by seed, one for each fold
    outcomes: list[Outcomes] = field(default_factory=list)  # for each seed; empty without predictions.csv

    @property
    def name(self) -> str:
        return str(self.paths[0]) if len(self.paths) == 1 else f"{self.paths[0]} and {len(self.paths) - 1} more"

    @property
    def runs(self) -> list[Payload]:
        return [result for folds in self.results.values() for result in folds]

    def get_scores(self, key: str = "top1") -> list[Any]:
        """One for each seed: the mean over its folds, or None if a fold has no such score."""
        scores = [[result[key] for result in folds] for folds in self.results.values()]
        return [None if None in folds else float(np.mean(folds)) for folds in scores]


def flatten_json(nested: Payload) -> Payload:
    return flatten_dict(json.loads(json.dumps(nested)))  # tuples become lists, as they are in a file


def get_settings(result: Payload) -> Payload:
    """Flat, and with defaults for the fields that an earlier format lacks."""
    defaults = asdict(ResolvedConfig("", "", "", train.PROBE, "", None, SkeletonSpec(0, 0)))
    settings = flatten_json(defaults) | flatten_json(result["settings"])
    del settings["seed"], settings["split_config.fold"]
    return settings | dict(source=result.get("source_hash"))


def describe_protocol(folds: list[Payload]) -> str:
    first, clip_count = folds[0], sum(result["total"] for result in folds)
    dataset = " ".join(filter(None, [first["dataset"], first["split"]]))
    text = f"{dataset}, {len(first['classes'])} classes, {clip_count:,} {first.get('scored', 'test')} clips"
    return f"{text} in {len(folds)} cross-validation fold(s)" if first.get("fold") else text


def load_outcomes(directories: list[Path]) -> Outcomes:
    """Of one seed's folds. Names lose their common prefix, which differs between machines."""
    rows = []
    for path in (directory / "predictions.csv" for directory in directories):
        if not path.exists():
            return {}
        with data.add_error_context(path), open(path, encoding="utf-8-sig", newline="") as file:
            fold = [(row["name"].replace("\\", "/"), row["truth"], row["prediction"]) for row in csv.DictReader(file)]
        rows += [(*row, 1 / (len(fold) * len(directories))) for row in fold]
    start = os.path.commonprefix([row[0] for row in rows]).rfind("/") + 1
    return {(name[start:], truth): (prediction == truth, weight) for name, truth, prediction, weight in rows}


def find_results(path: Path) -> list[Path]:
    return sorted(path.glob("seed*/result.json")) or [path / "result.json"]


def load_groups(paths: Sequence[Path]) -> dict[str, list[RunGroup]]:
    """The rows of each protocol, in the order of `paths`."""
    protocols: dict[str, list[RunGroup]] = {}
    loaded = set[Path]()
    for path in paths:
        by_seed: dict[int, dict[Path, Payload]] = {}
        for file in find_results(path):
            result = serialization.load_result(file)
            if "settings" not in result or not result["total"]:
                raise UsageError(f"{file}: expected a training run with a score; --eval and --train-all give none")
            if file.resolve() not in loaded:
                loaded.add(file.resolve())
                by_seed.setdefault(result["seed"], {})[file.parent] = result
        for seed, by_directory in sorted(by_seed.items()):
            folds, outcomes = list(by_directory.values()), load_outcomes(list(by_directory))
            settings, groups = get_settings(folds[0]), protocols.setdefault(describe_protocol(folds), [])
            if len({result.get("source_hash") for result in folds}) > 1:
                raise UsageError(f"{path}: the source was edited between the folds of seed {seed}")
            # A repeated seed is no new sample. It starts a row: its code may differ in a way that was not recorded.
            for group in groups:
                has_same_clips = group.outcomes[0].keys() == outcomes.keys()
                if group.settings == settings and has_same_clips and seed not in group.results:
                    break
            else:
                group = RunGroup(settings)
                groups.append(group)
            group.paths = list(dict.fromkeys([*group.paths, path]))
            group.results[seed] = folds
            group.outcomes.append(outcomes)
    return protocols


def compute_t_tail(t: float, degrees_of_freedom: float) -> float:
    """P(|T| > t) for Student's T. The angle atan(T / sqrt(dof)) has a density proportional to cos^(dof - 1)."""
    angles = (np.arange(100_000) + 0.5) * np.pi / 200_000
    density = np.cos(angles) ** (degrees_of_freedom - 1)
    return float(density[angles > np.arctan(t / np.sqrt(degrees_of_freedom))].sum() / density.sum())


def compute_p_value(a: np.ndarray, b: np.ndarray, weights: np.ndarray) -> float:
    """Two-sided, for equal accuracy. `a` and `b` (seeds, N) say which clips are correct; `weights` (N,) sum to 1.

    The difference varies with the sample of clips and with the seeds, so the two variances are added.
    With one seed each, this is McNemar's test with its continuity correction.
    """
    differences = weights * (a.mean(axis=0) - b.mean(axis=0))  # (N,): paired, so a clip's difficulty cancels
    terms = [(np.square(differences).sum(), max(1, len(weights) - 1))]  # (variance, degrees of freedom)
    terms += [((x @ weights).var(ddof=1) / len(x), len(x) - 1) for x in (a, b) if len(x) > 1]
    variance = sum(term for term, _ in terms)
    difference = abs(differences.sum()) - weights.max() / max(len(a), len(b))  # less the resolution of a mean score
    if difference <= 0:
        return 1.0
    degrees_of_freedom = variance**2 / sum(term**2 / dof for term, dof in terms)  # Welch-Satterthwaite
    return compute_t_tail(difference / np.sqrt(variance), degrees_of_freedom)


def format_difference(group: RunGroup, baseline: RunGroup, alpha: float) -> str:
    clips, baseline_clips = group.outcomes[0], baseline.outcomes[0]
    difference = np.mean(group.get_scores()) - np.mean(baseline.get_scores())
    if not (clips and baseline_clips):
        return f"{difference:+.1f}, not tested: no predictions.csv"
    if clips.keys() != baseline_clips.keys():
        return "not comparable: scored on other clips"
    a, b = (np.array([[seed[clip][0] for clip in clips] for seed in row.outcomes], float) for row in (group, baseline))
    p_value = compute_p_value(a, b, np.array([weight for _, weight in clips.values()]))
    verdict = "significant" if min(len(a), len(b)) > 1 else "significant on the clips; seed noise is not measured"
    p_text = f"p = {p_value:.3f}" if p_value >= 0.001 else "p ≤ 0.001"
    return f"{difference:+.1f}, {verdict if p_value < alpha else 'within noise'} ({p_text})"


def get_implied_settings(settings: Payload) -> Payload:
    """The named recipe's fields. Of a method's two tuned recipes, it is the one that `settings` match better."""
    if settings["method"] not in train.METHODS or settings["loss"] not in train.LOSSES:
        return {}
    get_recipe = train.RECIPES.get(settings["recipe_name"], train.get_paper_recipe)
    method = train.METHODS[settings["method"]]
    recipes = [get_recipe(*(settings[key] for key in ("method", "loss", "dataset", "split")))]
    if method.tuned_large and recipes[0] == method.tuned:
        recipes.append(method.tuned_large)
    candidates = [flatten_json(dict(recipe=asdict(recipe))) for recipe in recipes]
    return max(candidates, key=lambda fields: sum(settings.get(key) == value for key, value in fields.items()))


def find_differing_settings(groups: list[RunGroup]) -> list[str]:
    """Less those that follow from the others, as the optimizer does from the recipe's name."""
    differing = set[str]()
    for group in groups:
        settings, implied = group.settings, get_implied_settings(group.settings)
        for key, value in settings.items():
            if (key not in implied or implied[key] != value) and any(g.settings.get(key) != value for g in groups):
                differing.add(key)
    return sorted(differing)


def format_setting(group: RunGroup, key: str) -> str:
    value = group.settings.get(key)
    if key == "source" and value:
        return f"{value[:8]} (edited)" if group.runs[0].get("source_edited") else value[:8]
    return "-" if value is None else textwrap.shorten(str(value).strip("[]"), 30, placeholder=" ...")


def format_comparison(protocol: str, groups: list[RunGroup]) -> str:
    keys, alpha = find_differing_settings(groups), 0.05 / max(1, len(groups) - 1)  # Bonferroni
    has_duplicates = any(run["total_unseen"] < run["total"] for group in groups for run in group.runs)
    scores = dict(top1="Top-1", top1_unseen="Unseen") if has_duplicates else dict(top1="Top-1")
    rows = list[Row]()
    for group in groups:
        first, seconds = group.runs[0], np.median([run["seconds"] for run in group.runs])
        row: Row = {"Run": group.name}
        row |= {key.removeprefix("recipe.").removeprefix("view."): format_setting(group, key) for key in keys}
        row["Seeds"] = len(group.results)
        collapsed = any(run.get("collapsed") for run in group.runs)
        for key, column in scores.items():
            row[column] = format_mean_std([{key: x, "collapsed": collapsed} for x in group.get_scores(key)], key)
        row["Parameters"] = f"{first['params']:,}"
        row["MACs a view (M)"] = f"{first['macs'] / 1e6:.1f}" if first["macs"] else "-"
        row["Seconds"] = f"{seconds:.0f}"
        rows.append(row | {"Difference": format_difference(group, groups[0], alpha) if rows else "baseline"})
    table = format_table(protocol, rows)
    note = f"Mean ± standard deviation over seeds. Paired test on the clips: significant if p < {alpha:.2g}."
    return f"{table}\n{note}\n" if len(groups) > 1 else table


def plot_curves(figure: Any, groups: list[list[Payload]]) -> None:
    """A panel for each stage's loss, and one for the validation score. Each group of runs has a color."""
    panels: dict[str, list[tuple[Any, Any, str]]] = {}  # y label -> (steps, values, color) for each run
    for i, runs in enumerate(groups):
        for run in runs:
            for stage, losses in run["curves"].items():
                steps = np.linspace(0, run["steps"][stage], len(losses) + 1)[1:]
                label = f"{run['loss'] if stage == 'train' else stage} loss"
                panels.setdefault(label, []).append((steps, losses, f"C{i}"))
            if run.get("validation_curve"):
                steps, scores = np.transpose(run["validation_curve"])
                label = "validation top-1 by kNN (%)" if "top1_knn" in run else "validation top-1 (%)"
                panels.setdefault(label, []).append((steps, scores, f"C{i}"))
    for number, (label, curves) in enumerate(panels.items(), start=1):
        ax = figure.add_subplot(1, len(panels), number, xlabel="step", ylabel=label)
        for steps, values, color in curves:
            ax.plot(steps, values, color=color, linewidth=1, alpha=0.8)


def plot_comparison(protocols: dict[str, list[RunGroup]], path: Path) -> None:
    """For each protocol: every run's curves, and each seed's score."""
    from extras.plotting import plt

    figure = plt.figure(figsize=(11, 3.6 * len(protocols)))
    subfigures = figure.subfigures(len(protocols), squeeze=False)[:, 0]
    for subfigure, (protocol, groups) in zip(subfigures, protocols.items(), strict=True):
        left, right = subfigure.subfigures(1, 2, width_ratios=[4, 1])
        plot_curves(left, [group.runs for group in groups])
        score_ax = right.subplots()
        for i, group in enumerate(groups):
            score_ax.plot([i] * len(group.results), group.get_scores(), "o", color=f"C{i}", alpha=0.7)
        score_ax.set(ylabel="top-1 of each seed (%)", xticks=[], xlim=(-0.5, len(groups) - 0.5))
        subfigure.suptitle(protocol)
        subfigure.legend(score_ax.lines, [group.name for group in groups], loc="outside lower center", ncols=3)
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="overlay the curves; needs matplotlib")
    args = parser.parse_args(argv)
    protocols = load_groups(args.runs)
    print("\n".join(format_comparison(protocol, groups) for protocol, groups in protocols.items()), end="")
    if args.plot:
        plot_comparison(protocols, args.plot)


if __name__ == "__main__":
    with console.exit_on_user_error():
        main()
