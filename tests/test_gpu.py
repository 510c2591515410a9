"""Every command with the model on a CUDA GPU. Without one, test_simulated_device.py runs them on a simulated device."""

import json
import os
import random
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from utils import ROOT, load_weights, run_cli, write_synthetic_dataset

import sgn_sha
import train
from support import UsageError, console

DEVICE = os.environ.get("NANOSKEL_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA GPU")


@pytest.fixture
def flags(monkeypatch):
    monkeypatch.setattr(train, "PROBE", replace(train.PROBE, steps=10))  # only for speed
    return f"{write_synthetic_dataset('d', joints=17)} --layout coco --device {DEVICE} --batch-size 4"


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replay of a CUDA graph."""
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(1) or replay(graph))
    return calls


@pytest.mark.parametrize(
    "options",
    [
        "--method sgn_sha --set frames=3 mirror=true",
        "--method sgn --recipe paper --set frames=3 --stream bone",
        "--method conmlp --width 64 --labels 0.5",
        "--method conmlp --width 8 --recipe paper --loss supcon --stream-data",
        pytest.param("--method resnet50 --loss ce --set frames=3", marks=needs_cuda),
    ],
)
def test_model_trained_on_device_gives_same_probabilities_on_cpu(flags, options):
    result = run_cli(f"{flags} {options} --steps 5 --out o")
    assert result["device"].startswith(DEVICE)
    on_device, on_cpu = train.load_model("o", device=DEVICE), train.load_model("o")
    assert next(on_device.network.parameters()).device.type == DEVICE
    assert_close(on_device.predict_probabilities("d"), on_cpu.predict_probabilities("d"), atol=2e-3, rtol=0)
    assert run_cli(f"--eval --checkpoint o --device {DEVICE}")["confusion"] == result["confusion"]


@pytest.mark.parametrize("method", ["sgn_sha", "conmlp"])
def test_validation_and_transfer_run_on_device(flags, method):
    result = run_cli(f"{flags} --method {method} --set frames=3 --steps 2 --validate --out o")
    assert [step for step, _ in result["validation_curve"]] == [1, 2]
    assert run_cli(f"--finetune o --steps 1 --device {DEVICE}")["steps"] == {"train": 1}
    assert run_cli(f"--probe o --device {DEVICE}")["steps"] == {"probe": 10}


def test_prediction_and_detection_run_on_device(trained, capsys):
    root, _ = trained
    files = sorted(root.glob("clips/test/*/*"))[::15]
    on_device, on_cpu = train.load_model(root / "run", device=DEVICE), train.load_model(root / "run")
    np.testing.assert_allclose(on_device.embed(files), on_cpu.embed(files), atol=1e-3)
    recording = np.concatenate([train.read_clip(file) for file in files])
    expected = [segment[:3] for segment in on_cpu.segments(recording)]
    assert expected
    assert [segment[:3] for segment in on_device.segments(recording)] == expected
    capsys.readouterr()
    run_cli(f"--device {DEVICE} --checkpoint", root / "run", "--predict", files[0])
    assert capsys.readouterr().out.split("\t")[1] == on_cpu.predict(files[0])[0][0]


@pytest.mark.parametrize(
    "options",
    [
        "--set frames=3",
        "--method conmlp --width 8 --recipe paper",
        pytest.param("--precision bf16 --cuda-graph", marks=needs_cuda),
    ],
)
def test_resumed_run_equals_uninterrupted_run(flags, monkeypatch, options):
    flags, update = f"{flags} {options} --steps 12", console.ProgressBar.update

    def interrupt(self, completed, get_postfix=None):
        if self.label.endswith("train") and completed == 6:
            signal.raise_signal(signal.SIGINT)
        update(self, completed, get_postfix)

    run_cli(f"{flags} --out whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(console.ProgressBar, "update", interrupt)
        run_cli(f"{flags} --out resumed")
    run_cli(f"{flags} --out resumed --resume")
    assert_close(load_weights("resumed"), load_weights("whole"), atol=0, rtol=0)


@needs_cuda
@pytest.mark.parametrize("method", ["sgn_sha", "sgn", "conmlp"])
@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_cuda_graph_gives_the_eager_weights(flags, replays, method, recipe):
    flags = f"{flags} --method {method} --recipe {recipe} --steps 10"
    run_cli(f"{flags} --out eager")
    assert not replays
    run_cli(f"{flags} --cuda-graph --out graph")
    assert len(replays) == (3 * 7 if method == "conmlp" else 7)  # all but three steps of each stage
    assert_close(load_weights("graph"), load_weights("eager"), atol=0, rtol=0)


@needs_cuda
@pytest.mark.parametrize("edit", ["item", "host random number", "step counter"])
def test_edit_that_cannot_be_captured_runs_eagerly(flags, monkeypatch, replays, capsys, edit):
    pool, calls = sgn_sha.spatial_max_pool, []

    def edited_pool(x):
        calls.append(1)
        factors = {"item": lambda: float(x.max() > -1), "host random number": lambda: 1.0 + (random.random() > 2)}
        return pool(x) * factors.get(edit, lambda: 1 + 1e-7 * len(calls))()

    monkeypatch.setattr(sgn_sha, "spatial_max_pool", edited_pool)
    monkeypatch.setattr(train.TrainedModel, "check_reference", lambda self: None)
    assert run_cli(f"{flags} --cuda-graph --steps 8")["steps"] == {"train": 8}
    assert not replays
    assert "runs without a CUDA graph" in capsys.readouterr().out


@needs_cuda
@pytest.mark.parametrize("options", ["", "--precision bf16 --cuda-graph"])
def test_default_run_learns(options):
    assert run_cli(f"--device cuda {options}")["top1"] >= 93


@needs_cuda
def test_torchrun_trains_with_nccl_and_refuses_more_processes_than_gpus(flags):
    def run_torchrun(num_processes, *arguments):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port=29517"]
        command = [*launcher, f"--nproc-per-node={num_processes}", ROOT / "train.py", *flags.split(), *arguments]
        loopback = dict(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        return subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=120)

    num_gpus = torch.cuda.device_count()
    process = run_torchrun(min(2, num_gpus), "--steps", "5", "--out", "o")
    assert process.returncode == 0, process.stderr
    assert json.loads(Path("o/result.json").read_text())["processes"] == min(2, num_gpus)
    assert f"this machine has {num_gpus} GPU" in run_torchrun(num_gpus + 1, "--steps", "1").stderr


@needs_cuda
def test_missing_gpu_is_refused(flags):
    with pytest.raises(UsageError, match="no such device"):
        run_cli(f"{flags} --device cuda:{torch.cuda.device_count()}")


def test_tensor_left_on_the_cpu_fails(flags, monkeypatch):
    monkeypatch.setattr(sgn_sha.Semantics, "get_embeddings", lambda self: self(torch.eye(self.fc1.in_features)))
    with pytest.raises(RuntimeError, match="same device"):
        run_cli(f"{flags} --steps 1")
