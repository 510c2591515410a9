"""support/cli.py and support/config.py: an invalid request is refused, from the command and from Python alike."""

import os

import numpy as np
import pytest
from utils import make_synthetic_data, run_cli, run_training, write_synthetic_dataset

import train
from support import UsageError


@pytest.mark.parametrize(
    "flags,cause",
    [
        ("--method sgn --heads 2", "heads has no effect"),
        ("--heads 0", "--heads: expected int in"),
        ("--width 64", "width has no effect"),
        ("--temperature 0.1", "temperature has no effect"),
        ("--epochs 1 --steps 1", "exclude"),
        ("--steps 0", "steps: expected int in"),
        ("--lr nan", "lr: expected float"),
        ("--labels 0", "--labels"),
        ("--seeds 0", "--seeds"),
        ("--dataset ntu60 --split xset", "no split xset"),
        ("--data .", "needs a --dataset"),
        ("--dataset custom", "needs --data"),
        ("--dataset custom --data nowhere", "no such"),
        ("--layout nobody", "--layout"),
        ("--group (", "--group"),
        ("--group s..", "goes with --validate"),
        ("--train-all --validate", "excludes"),
        ("--dataset custom --data . --values ???", "--values"),
        ("--method resnet50 --set dropout=0.1", "dropout has no effect"),
        ("--set normalize_input=true", "normalize_input has no effect"),
        ("--set augment_probe=true", "augment_probe has no effect"),
        ("--method conmlp --set smoothing=0.1", "smoothing has no effect"),
        ("--method conmlp --recipe paper --set warp=1", "warp has no effect"),
        ("--set rotate=1,2", "rotate: expected 3 angles"),
        ("--set frames=2.5", "frames: expected an int, got '2.5'"),
        ("--set shear=nan", "shear"),
        ("--set miror=true", "unknown field 'miror'; valid fields: .*mirror"),
        ("--set dropout=7", r"dropout: expected float in \[0, 0.99\], got 7"),
        ("--predict a.csv", "--checkpoint"),
        ("--checkpoint m.pt --eval --seed 0", "--seed"),
        ("--flops --steps 3", "--steps"),
        ("--cuda-graph", "CUDA"),
        ("--device nowhere", "no such device"),
    ],
)
def test_invalid_flags_are_refused_and_leave_no_file(flags, cause):
    with pytest.raises(UsageError, match=cause):
        run_cli(flags)
    assert not os.listdir()


@pytest.mark.parametrize(
    "options,cause",
    [
        (dict(method="gcn"), "--method: expected one of sgn_sha"),
        (dict(loss="barlow"), "--loss: expected one of ce"),
        (dict(recipe="best"), "--recipe"),
        (dict(data="ucla"), "expected a DataConfig"),
        (dict(overrides=dict(stream="velocity")), "stream: expected one of joint"),
        (dict(overrides=dict(optimizer="lion")), "--optimizer"),
        (dict(overrides=dict(schedule="linear")), "--schedule"),
        (dict(overrides=dict(mirror="false")), "mirror: expected true or false"),
        (dict(overrides=dict(steps=2.5)), "steps: expected int"),
        (dict(data=train.DataConfig(folds=3)), "run_experiment"),
    ],
)
def test_invalid_config_is_refused_from_python(options, cause):
    with pytest.raises(UsageError, match=cause):
        run_training(**options)


def test_arrays_give_the_commands_run_and_write_nothing():
    overrides = dict(steps=np.int64(2), frames=3, rotate=np.array([0.1, 0.2, 0.3]))
    result = run_training(data=make_synthetic_data(), overrides=overrides)
    assert not os.listdir()
    assert not os.listdir(os.environ["NANOSKEL_CACHE"])
    expected = run_cli(f"{write_synthetic_dataset('d')} --steps 2 --set frames=3 rotate=0.1,0.2,0.3 --out o")
    assert result.metrics.keys() == expected.keys()
    assert (result.metrics["curves"], result.metrics["confusion"]) == (expected["curves"], expected["confusion"])
    result.model.save("model.pt")
    assert train.load_model("model.pt").predict("d") == result.model.predict("d") == train.load_model("o").predict("d")


@pytest.mark.parametrize("method", ["sgn_sha", "conmlp"])
def test_train_all_scores_nothing(capsys, method):
    result = run_cli(f"{write_synthetic_dataset('d')} --method {method} --steps 1 --set frames=3 --train-all --out o")
    assert (result["train_clips"], result["total"], result["top1"]) == (15, 0, None)
    assert "there is no score" in capsys.readouterr().out
    assert len(train.load_model("o").predict("d")) == 15
