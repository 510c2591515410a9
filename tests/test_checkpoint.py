"""support/training/checkpoint.py and run_directory.py: resuming, stopping, and never losing or overwriting anything."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from utils import load_weights, make_noise, run_cli, start_cli_process, write_file, write_synthetic_dataset

import train
from support import UsageError, console
from support.training import checkpoint, run_directory


@pytest.fixture
def steps_taken(monkeypatch):
    steps, record_loss = [], checkpoint.StageState.record_loss

    def record_step(stage, loss):
        steps.append((stage.name, stage.step))
        record_loss(stage, loss)

    monkeypatch.setattr(checkpoint.StageState, "record_loss", record_step)
    return steps


@pytest.mark.parametrize(
    "flags,stage,step",
    [
        ("--recipe tuned --set frames=3 --validate", "train", 3),
        ("--method conmlp", "pre-train", 2),
        ("--method conmlp", "probe", 47),
    ],
)
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, SystemError])
def test_resuming_is_bit_exact(monkeypatch, steps_taken, flags, stage, step, error_type):
    flags, update = f"{flags} {write_synthetic_dataset('d')} --steps 6 --batch-size 5", console.ProgressBar.update

    def interrupt(self, completed, get_postfix=None):
        if (self.label, completed) == (stage, step):
            if error_type is SystemError:
                raise SystemError  # a crash: nothing more is saved
            signal.raise_signal(signal.SIGINT)
        update(self, completed, get_postfix)

    uninterrupted = run_cli(f"{flags} --out uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(error_type):
        patch.setattr(console.ProgressBar, "update", interrupt)
        run_cli(f"{flags} --out interrupted")
    saved = torch.load("interrupted/checkpoint.pt")["stages"].get(stage, {"step": 0})["step"]
    assert (
        saved == step if error_type is KeyboardInterrupt else (stage != "probe") <= saved < step
    )  # a probe starts again
    steps_taken.clear()
    resumed = run_cli(f"{flags} --out interrupted --resume")
    assert steps_taken[0] == (stage, saved)
    assert Path("interrupted/metrics.csv").read_text() == Path("uninterrupted/metrics.csv").read_text()
    assert all(resumed[key] == uninterrupted[key] for key in ("curves", "validation_curve"))
    assert_close(load_weights("interrupted"), load_weights("uninterrupted"), atol=0, rtol=0)


def test_resuming_after_kill_9(steps_taken):
    flags = f"{write_synthetic_dataset('d')} --method conmlp --loss ce --width 16 --steps 200"
    process = start_cli_process(f"{flags} --out killed")
    while process.poll() is None and not (
        Path("killed/checkpoint.pt").exists() and torch.load("killed/checkpoint.pt")["stages"]
    ):
        time.sleep(0.01)
    process.kill()
    assert process.wait() != 0
    saved = torch.load("killed/checkpoint.pt")["stages"]["train"]["step"]
    run_cli(f"{flags} --out killed --resume")
    assert 0 < saved < 200 and steps_taken == [("train", step) for step in range(saved, 200)]
    run_cli(f"{flags} --out uninterrupted")
    assert_close(load_weights("killed"), load_weights("uninterrupted"), atol=0, rtol=0)


def test_resuming_leaves_the_callers_thread_count():
    flags, num_threads = f"{write_synthetic_dataset('d')} --method conmlp --loss ce --steps 1", torch.get_num_threads()
    run_cli(f"{flags} --out o")
    Path("o/result.json").unlink()
    torch.save(torch.load("o/checkpoint.pt") | dict(threads=num_threads + 1), "o/checkpoint.pt")
    assert run_cli(f"{flags} --out o --resume")["threads"] == num_threads + 1
    assert torch.get_num_threads() == num_threads


def test_no_run_overwrites_another():
    flags = f"{write_synthetic_dataset('d')} --method conmlp --loss ce --steps 2 --lr 0.001"
    assert run_cli(flags)["confusion"] == run_cli(flags)["confusion"] and len(os.listdir("runs")) == 2
    assert (
        run_cli(f"{flags} --out o")["confusion"]
        == run_cli("--eval --checkpoint o --data", shutil.copytree("d", "moved"))["confusion"]
    )
    before = {path: path.read_bytes() for path in Path("o").iterdir()}
    with pytest.raises(UsageError, match="already holds a run"):
        run_cli(f"{flags} --out o")
    with pytest.raises(UsageError, match="lr was 0.001, now 0.5"):
        run_cli(f"{flags} --out o --resume --lr 0.5")
    write_file("d/a/0.npy", make_noise(5, 4, 2, seed=99))
    with pytest.raises(UsageError, match="data was"):
        run_cli(f"{flags} --out o --resume")
    assert before == {path: path.read_bytes() for path in Path("o").iterdir()}
    if sys.platform != "win32":
        with run_directory.lock_output_directory(Path("busy"), False), pytest.raises(UsageError, match="in use"):
            run_cli(f"{flags} --out busy")


def test_a_full_disk_loses_nothing(monkeypatch):
    flags, calls = f"{write_synthetic_dataset('d')} --method conmlp --loss ce --steps 6 --out o", itertools.count()

    def fsync(_):
        if next(calls) > 5:
            raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(SystemExit, match="checkpoint.pt: No space"),
        console.exit_on_user_error(),
    ):
        patch.setattr(os, "fsync", fsync)
        run_cli(flags)
    assert (
        sorted(os.listdir("o")) == ["checkpoint.pt", "metrics.csv"]
        and torch.load("o/checkpoint.pt")["stages"]["train"]["step"] == 2
    )
    assert run_cli(f"{flags} --resume")["steps"] == {"train": 6}


@pytest.mark.parametrize("when", ["save", "update_batch_norm"])
def test_sigterm_is_not_lost_at_the_end_of_a_stage(monkeypatch, when):
    owner = checkpoint.Checkpointer if when == "save" else train.TrainedModel
    original = getattr(owner, when)

    def terminated(self, *args):
        if when == "update_batch_norm" or self.stages.get("train", {}).get("step") == 2:
            signal.raise_signal(signal.SIGTERM)
        original(self, *args)

    monkeypatch.setattr(owner, when, terminated)
    with pytest.raises(KeyboardInterrupt):
        run_cli(f"{write_synthetic_dataset('d')} --steps 2 --out o")
    assert (
        sorted(os.listdir("o")) == ["checkpoint.pt", "metrics.csv"]
        and torch.load("o/checkpoint.pt")["stages"]["train"]["step"] == 2
    )


def test_a_closed_pipe_does_not_end_training():
    process = start_cli_process(
        f"{write_synthetic_dataset('d')} --steps 2 --out o", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    process.stdout.close()
    assert process.wait() == 0 and Path("o/result.json").exists()


def test_running_out_of_memory_gives_a_one_line_error():
    with pytest.raises(SystemExit, match="out of memory.*--batch-size"), console.exit_on_user_error():
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="size"), console.exit_on_user_error():
        torch.ones(2) @ torch.ones(3)


def test_seeds_and_folds_resume_and_are_summarized(steps_taken, capsys):
    flags = f"{write_synthetic_dataset('d', count=6)} --method conmlp --loss ce --steps 2 --folds 3 --seed 4 --out o"
    run_cli(f"{flags} --seeds 1")
    steps_taken.clear()
    summary = run_cli(f"{flags} --seeds 2 --resume")
    assert len(steps_taken) == 3 * 2 and summary == json.loads(Path("o/summary.json").read_text())
    assert [r["folder"] for r in summary["runs"]] == [f"seed{s}-fold{f}" for s in (4, 5) for f in (1, 2, 3)]
    scores = np.array([json.loads(Path("o", r["folder"], "result.json").read_text())["top1"] for r in summary["runs"]])
    expected = scores.mean(), *(scores.reshape(2, 3).mean(axis).std(ddof=1) for axis in (1, 0))
    assert [summary[key] for key in ("top1", "std_over_seeds", "std_over_folds")] == pytest.approx(expected)
    assert f"mean top-1 {scores.mean():.2f}% of 6 runs" in capsys.readouterr().out
    assert not torch.equal(load_weights("o/seed4-fold1")["fc1.weight"], load_weights("o/seed5-fold1")["fc1.weight"])
    assert run_cli("--eval --checkpoint o/seed4-fold2")["top1"] == scores[1]
    with pytest.raises(UsageError, match="already holds a run"):
        run_cli(flags)
    with pytest.raises(UsageError, match="begun with --seeds or --folds"):
        run_cli(flags.replace("--folds 3", "--resume"))
    with pytest.raises(UsageError, match="summary.json has seeds that this command lacks"):
        run_cli(f"{flags} --resume")
    assert summary == json.loads(Path("o/summary.json").read_text())


def test_finished_runs_resume_without_their_checkpoints(steps_taken):
    flags = f"{write_synthetic_dataset('d')} --method conmlp --loss ce --steps 2 --folds 2 --out o --resume"
    summary = run_cli(flags)
    for path in Path("o").glob("*/checkpoint.pt"):
        path.unlink()
    steps_taken.clear()
    assert run_cli(flags) == summary
    assert not steps_taken
    with pytest.raises(UsageError, match="lr was"):
        run_cli(f"{flags} --lr 0.5")


def test_metrics_csv_has_each_steps_loss_and_the_validation_scores():
    result = run_cli(f"{write_synthetic_dataset('d')} --method conmlp --loss ce --steps 20 --validate --out o")
    rows = np.genfromtxt("o/metrics.csv", delimiter=",", names=True)
    assert rows["loss"] == pytest.approx(result["curves"]["train"], abs=1e-4)
    assert rows[["step", "validation_top1"]][1::2].tolist() == list(map(tuple, result["validation_curve"]))
