"""Time nanoskel. Run it on an idle machine.

    python extras/benchmark.py                          all parts but scale
    python extras/benchmark.py steps --device cuda
    python extras/benchmark.py scale --clips 11448      synthetic NTU at a tenth of NTU120; 114480 is all of it

The clips are synthetic, in NTU's format and at its sizes. They say nothing about accuracy. Peak memory needs Linux.
"""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count, product
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import data  # noqa: E402
import train  # noqa: E402
from extras import synthetic_data  # noqa: E402
from extras.synthetic_data import generate_ntu_clip  # noqa: E402
from support import cli, speed  # noqa: E402
from support.datasets import loader  # noqa: E402


def measure_median_time(fn: Callable[[], object], min_seconds: float = 3.0) -> float:
    """The median seconds of a call, after one to warm up."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < min_seconds:
        start = time.perf_counter()
        fn()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def make_train_step(flags: str, device: str) -> tuple[Callable[[], object], int]:
    """train.fit()'s step on NTU-sized clips: batching, augmentation, forward, backward, update. And its batch size."""
    request = cli.make_train_config(train.parse_args([*flags.split(), "--dataset", "ntu60", "--device", device]))
    with contextlib.redirect_stdout(io.StringIO()), train.open_run(request.runtime) as run:
        config = train.resolve_benchmark_config(request)
    clips = data.make_clips(map(generate_ntu_clip, range(2000)), 25, 3).to(run.device)
    clips.labels.random_(60)
    module = train.TrainingModule(train.make_network(config, 60), config)
    loss_fn = partial(train.compute_loss, run.wrap_module(module), clips, config, run.device.type)
    lr, batch_size = torch.tensor(config.recipe.lr, device=run.device), config.recipe.batch_size
    optimizer = train.make_optimizer(module, config.recipe, lr, config.precision)
    step_fn = run.wrap_cuda_graph(partial(train.train_step, loss_fn, optimizer), optimizer, clips.labels)
    return lambda: step_fn(torch.randint(len(clips), (batch_size,), device=run.device)), batch_size


def measure_step_time(step_fn: Callable[[], object], device: str) -> float:
    if device == "cpu":
        return measure_median_time(step_fn, 1.5)

    def run_steps() -> None:
        for _ in range(20):  # a GPU runs ahead of the host, so one step cannot be timed alone
            step_fn()
        torch.accelerator.synchronize()

    return measure_median_time(run_steps, 0.3) / 20


def benchmark_steps(args: argparse.Namespace, directory: Path) -> None:
    variants = ["", "--precision fp32 --plain"] + (
        ["--cuda-graph", "--precision bf16 --cuda-graph"] if args.device != "cpu" else []
    )
    cases = [f"--method {method} {variant}" for method in ("sgn", "sgn_sha", "conmlp") for variant in variants]
    cases += ["--method sgn_sha --recipe tuned", "--method conmlp --recipe tuned", "--method resnet50 --batch-size 32"]
    for flags in cases:
        step_fn, batch_size = make_train_step(flags, args.device)
        seconds = measure_step_time(step_fn, args.device)
        print(f"{flags:50} {1e3 * seconds:8.2f} ms {batch_size / seconds:9,.0f} clips/s")


def benchmark_reading(args: argparse.Namespace, directory: Path) -> None:
    synthetic_data.write_ntu(directory / "ntu", 4000)
    with zipfile.ZipFile(directory / "ntu.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in sorted((directory / "ntu").iterdir()):
            archive.write(path, path.name)
    for name, num_workers in product(["ntu", "ntu.zip"], sorted({1, min(8, os.process_cpu_count() or 1)})):
        os.environ["NANOSKEL_CACHE"] = str(directory / f"cache{num_workers}")
        start = time.perf_counter()
        loader.load_dataset(train.DataConfig("ntu120", "xset", [str(directory / name)]), num_workers=num_workers)
        print(f"reading {name} with {num_workers} worker(s): {4000 / (time.perf_counter() - start):,.0f} clips/s")


def train_briefly(clips: list[np.ndarray], labels: list[int], num_steps: int, **options: str) -> train.Predictor:
    data_config = train.DataConfig.from_arrays(clips, labels)
    config = train.TrainConfig(data=data_config, overrides=dict(steps=num_steps), runtime=train.RuntimeConfig("cpu"))
    with contextlib.redirect_stdout(io.StringIO()):
        return train.train(replace(config, **options)).model  # type: ignore[arg-type]


def benchmark_latency(args: argparse.Namespace, directory: Path) -> None:
    clips = [generate_ntu_clip(seed)[:, 0] for seed in range(20)]
    for method, recipe in [("sgn", "paper"), ("sgn_sha", "paper"), ("sgn_sha", "tuned")]:
        path = directory / f"{method}-{recipe}.pt"
        train_briefly(clips, [0, 1] * 10, 1, method=method, recipe=recipe).save(path)
        seconds = measure_median_time(partial(train.load_model(path).predict, clips[1]), 1)
        print(f"{method}, {recipe}: predict() of one array {1e3 * seconds:.2f} ms")


def benchmark_recordings(args: argparse.Namespace, directory: Path) -> None:
    """On one core, with a model of 33 joints at 30 frames a second: UI-PRMD at twice its rate, with 11 joints more."""

    def upsample(x: np.ndarray) -> np.ndarray:
        x = np.concatenate([x[:, 0], (x[:, 0, ::2] + x[:, 0, 1::2]) / 2], axis=1)
        return np.stack([x[:-1], (x[:-1] + x[1:]) / 2], axis=1).reshape(-1, 33, 3)

    named_clips = data.read_uiprmd()
    clips = [upsample(x) for x in named_clips.values()]
    train_briefly(clips, [int(name[1:3]) for name in named_clips], 300).save(directory / "stream.pt")
    frames = np.concatenate([clips[i] for i in np.random.default_rng(0).permutation(len(clips))])
    for minutes in (6, 60):
        (directory / "long.csv").write_bytes(synthetic_data.format_csv(np.resize(frames, (minutes * 1800, 33, 3))))
        flags = ["--segments", "--checkpoint", directory / "stream.pt", "--predict", directory / "long.csv"]
        profile_command(f"--segments of {minutes} minutes", "train.py", *flags, OMP_NUM_THREADS="1")
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    stream, start = train.load_model(directory / "stream.pt").stream(), time.perf_counter()
    for frame in frames[:10_000]:
        stream.push(frame)
    print(f"a live frame: {(time.perf_counter() - start) / 10:.2f} ms, with a delay of {stream.delay} frames")
    torch.set_num_threads(num_threads)


def benchmark_formats(args: argparse.Namespace, directory: Path) -> None:
    lengths = 100, 1000, 10_000
    files = [synthetic_data.write_clips(directory / f"{length} frames", length) for length in lengths]
    for paths in zip(*files, strict=True):
        print(f"read_clip, {paths[0].name:26}", end="")
        for length, path in zip(lengths, paths, strict=True):
            seconds = measure_median_time(partial(train.read_clip, path), 0)
            tracemalloc.start()
            train.read_clip(path)
            megabytes = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            print(f" {length:7,} frames {1e3 * seconds:6.1f} ms {megabytes:5.1f} MB", end="")
        print()


def benchmark_growth(args: argparse.Namespace, directory: Path) -> None:
    """Whole runs of 10 steps, so that everything but training shows. The first run on each form parses it."""
    for num_clips in (300, 3000):
        paths = synthetic_data.write_sets(directory / f"{num_clips} clips", num_clips)
        first = next(iter(paths))
        for i, (name, flags) in enumerate([*product(paths, [""]), (first, "--validate"), (first, "--folds 3")]):
            command = f"train.py --dataset custom --steps 10 {flags} --data".split()
            label = f"{num_clips:,} clips in {name} {flags}"
            profile_command(label, *command, paths[name], "--out", directory / f"{num_clips}-{i}")


def profile_command(label: str, *arguments: object, **environment: str) -> None:
    """Wall time with Python's start-up, and peak memory summed over the workers too (shared pages once).

    Resident memory includes the pages of the mapped cache, which the system may drop at will; allocated does not.
    """
    command, start, peak = [sys.executable, *map(str, arguments)], time.perf_counter(), np.zeros(2)
    devnull = subprocess.DEVNULL
    process = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, stdout=devnull, stderr=devnull)
    for tick in count():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.05)
            break
        with contextlib.suppress(OSError, IndexError):
            if tick % 10 == 9:
                pids = [process.pid, *Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]
                maps = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
                kilobytes = [[int(text.split(key)[1].split()[0]) for key in ("Pss:", "Pss_Anon:")] for text in maps]
                peak = np.maximum(peak, np.sum(kilobytes, axis=0) / 1024)
    if process.returncode:
        sys.exit(f"failed: {' '.join(command)}")
    print(f"{label:48} {time.perf_counter() - start:7.1f} s {peak[0]:6,.0f} MB resident {peak[1]:6,.0f} MB allocated")


def benchmark_commands(args: argparse.Namespace, directory: Path) -> None:
    def profile_train(label: str, flags: str, *paths: Path) -> None:
        profile_command(label, "train.py", "--device", args.device, *flags.split(), *paths)

    profile_command("import torch, for comparison", "-c", "import torch")
    profile_train("the default run", "--out", directory / "default")
    script = f"from train import *; train(TrainConfig(runtime=RuntimeConfig({args.device!r})))"
    profile_command("the same from Python", "-c", script)
    profile_train("--eval of 500 clips", "--eval --checkpoint", directory / "default")
    profile_train("ConMLP, 1 step and both probes", "--method conmlp --steps 1 --out", directory / "probe")
    profile_train("the paper's recipe, 10 steps", "--recipe paper --steps 10 --out", directory / "paper")
    files = [directory / f"{i}.csv" for i in range(1000)]
    for seed, file in enumerate(files):
        file.write_bytes(synthetic_data.format_csv(generate_ntu_clip(seed)[:, 0, :22]))
    for model, num_files in product(["default", "paper"], [1, 1000]):
        flags = f"--checkpoint {directory / model} --predict"
        profile_train(f"--predict of {num_files} CSV file(s), {model}", flags, *files[:num_files])


def benchmark_scale(args: argparse.Namespace, directory: Path) -> None:
    synthetic_data.write_ntu(directory / "many", args.clips)
    source = ["--dataset", "ntu120", "--split", "xset"]
    profile_command(f"preparing {args.clips:,} clips", "train.py", *source, "--inspect", directory / "many")
    profile_command("a second start, from the cache", "train.py", *source, "--inspect", directory / "many")
    flags = [*source, "--method", "conmlp", "--recipe", "tuned", "--steps", 10, "--data", directory / "many"]
    profile_command("tuned ConMLP: 10 steps, probes, kNN", "train.py", *flags, "--out", directory / "run")
    profile_command("--eval of it", "train.py", "--eval", "--checkpoint", directory / "run")


PARTS = dict(
    latency=benchmark_latency, formats=benchmark_formats, recordings=benchmark_recordings, steps=benchmark_steps,
    reading=benchmark_reading, commands=benchmark_commands, growth=benchmark_growth, scale=benchmark_scale,
)  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--device", default="cpu", help="for steps and commands")
    parser.add_argument("--clips", type=int, default=11_448, help="for scale: 1,000 to 150,000")
    args = parser.parse_args()
    if not 1000 <= args.clips <= 150_000:
        parser.error("--clips must be from 1,000 to 150,000")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {args.device}")
    for name, benchmark in PARTS.items():
        if name in args.parts or (not args.parts and name != "scale"):
            if name in ("steps", "reading"):  # as the command does. It is irreversible, so the Python calls come first
                speed.keep_freed_memory()
            with tempfile.TemporaryDirectory() as directory:
                os.environ["NANOSKEL_CACHE"] = os.path.join(directory, "cache")
                benchmark(args, Path(directory))


if __name__ == "__main__":
    main()
