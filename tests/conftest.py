import os
from dataclasses import replace

import pytest
import torch
from utils import format_csv, iter_exercises, project_to_pixels, run_cli, write_file

import train
from support import speed

speed.keep_freed_memory()  # as the command does


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """With pytest-xdist, a bare `pytest` runs up to four files at a time, each on one thread."""
    is_bare = not config.invocation_params.args and not hasattr(config, "workerinput")
    if is_bare and config.pluginmanager.hasplugin("xdist"):
        config.option.numprocesses, config.option.dist = min(4, os.process_cpu_count()), "loadfile"
        os.environ["OMP_NUM_THREADS"] = "1"
    return (yield)


@pytest.fixture(scope="module", autouse=True)
def shorten_auxiliary_stages():
    """Only for speed: in a run of a few steps, these would be most of the work."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "PROBE", replace(train.PROBE, steps=100, epochs=0))
        patch.setattr("support.inference.model.BATCH_NORM_CLIPS", 64)
        yield


@pytest.fixture(autouse=True)
def isolated_environment(request, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NANOSKEL_CACHE", str(tmp_path_factory.mktemp("cache")))
    if request.module.__name__ != "test_detector":  # only for speed
        monkeypatch.setattr(train.proposals, "get_window_budget", lambda *_: 32)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Three real exercises as a newcomer has them: CSV files of 2D pixels, with 11 of the joints."""
    root = tmp_path_factory.mktemp("own")
    for subset, class_name, name, x in iter_exercises():
        write_file(root / "clips" / subset / class_name / f"{name}.csv", format_csv(project_to_pixels(x)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NANOSKEL_CACHE", str(root / "cache"))
        flags = "--dataset custom --steps 60 --batch-size 16 --data"
        return root, run_cli(flags, root / "clips", "--out", root / "run")
