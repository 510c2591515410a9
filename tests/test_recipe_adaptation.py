"""support/training/recipe_adaptation.py: overrides, and how a recipe is adapted to the data."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from utils import iter_exercises, make_noise, make_synthetic_data, run_training

import data
import train
from support import UsageError, layouts
from support.training import recipe_adaptation


@pytest.mark.parametrize("method", ["sgn", "sgn_sha", "conmlp"])
def test_every_accepted_override_changes_the_run(method):
    options = dict(width=64) if method == "conmlp" else {}

    def run(**overrides):
        overrides = dict(steps=3, frames=3, mirror=False, batch_size=4) | overrides
        data_config = make_synthetic_data(17, layout="coco")
        result = run_training(method=method, loss="ce", data=data_config, overrides=overrides, **options)
        return result, result.model.predict_probabilities(make_noise(9, 17, 2))

    base, base_probabilities = run()
    recipe = base.model.models[0].config.recipe
    changes = {bool: lambda v: not v, int: lambda v: v + 1, float: lambda v: 0.01 + 0.6 * (v < 0.4)}
    choices = dict(rotate=(1, 0.1, 1), optimizer="sgd", schedule="constant", stream="bone")
    choices |= dict(full_offset_epochs=100, length_factor=2)
    names = set(recipe_adaptation.get_override_fields()) - {"epochs"}
    for name in sorted(names) if method == "conmlp" else ["dropout", "frames", "normalize_input"]:
        value = (asdict(recipe) | asdict(recipe.view))[name]
        try:
            result, probabilities = run(**{name: choices.get(name) or changes[type(value)](value)})
        except UsageError as error:
            assert "has no effect" in str(error)
            assert name in "normalize_input augment_probe mlp_head shared_center temperature mirror_views"
        else:
            assert (result.metrics["curves"] != base.metrics["curves"]) == (name != "views"), name  # for scoring only
            assert not torch.equal(probabilities, base_probabilities), name


def make_sided_data():
    """One arm raised, or the other: each class is the other's mirror image."""
    flip_indices, arrays = list(layouts.LAYOUTS["uiprmd"].flip_indices), dict(train=([], []), test=([], []))
    for subset, _, name, x in iter_exercises(labels=[6]):
        if name[4:7] not in ("s07", "s10"):  # they use the other arm
            is_flipped = int(name[-1]) % 2
            arrays[subset][0].append(x[:, flip_indices] * [-1, 1, 1] if is_flipped else x)
            arrays[subset][1].append("right" if is_flipped else "left")
    return train.DataConfig.from_arrays(*arrays["train"], *arrays["test"], layout="uiprmd")


def is_mirrored(result):
    return result.metrics["settings"]["recipe"]["view"]["mirror"]


def test_mirroring_is_off_where_it_would_change_the_label(capsys):
    data_config, overrides = make_sided_data(), dict(steps=1, frames=4)
    result = run_training("o", data=data_config, overrides=overrides | dict(steps=40))
    assert not is_mirrored(result)
    assert result.metrics["top1"] == 100
    assert "recipe: mirror True -> False (mirroring would turn one class into another)" in capsys.readouterr().out
    assert not is_mirrored(run_training(data=replace(data_config, layout=""), probe="o"))
    assert not is_mirrored(run_training(data=data_config, finetune="o", overrides=overrides))
    assert is_mirrored(run_training(data=data_config, overrides=overrides | dict(mirror=True)))


def test_mirroring_is_on_where_it_keeps_the_label():
    config = train.fill_defaults(train.TrainConfig("conmlp", recipe="tuned"))
    skeleton = train.SkeletonSpec(22, 3, kinect=True, num_persons=1)
    assert train.resolve_config(config, skeleton, data.load().train).view.mirror


def test_probe_does_not_mirror_if_its_encoder_did_not():
    overrides = dict(steps=1, mirror=False)
    run_training("o", method="conmlp", data=make_synthetic_data(21, layout="hand"), overrides=overrides)
    assert not is_mirrored(run_training(probe="o", data=make_synthetic_data(21)))


def test_mirroring_without_a_layout_is_refused():
    with pytest.raises(UsageError, match="--layout"):
        run_training(data=make_synthetic_data(), overrides=dict(mirror=True))


def test_huge_skeleton_gets_a_smaller_batch():
    config = train.fill_defaults(train.TrainConfig(recipe="paper", data=make_synthetic_data()))
    assert train.resolve_config(config, train.SkeletonSpec(75, 3)).recipe.batch_size == 64
    assert 4 <= train.resolve_config(config, train.SkeletonSpec(543, 3)).recipe.batch_size <= 16


def test_every_difference_from_the_named_recipe_is_printed(capsys):
    config = train.fill_defaults(train.TrainConfig("conmlp", recipe="paper", data=train.DataConfig("uiprmd")))
    train.resolve_benchmark_config(config)
    assert capsys.readouterr().out.splitlines() == [
        "recipe: num_persons 2 -> 1 (as the training clips have)",
        "recipe: frames 300 -> 80 (the longest training clip)",
        "recipe: steps 5000 -> 500 (a short demo on the built-in data)",
    ]


def test_custom_data_gets_the_tuned_recipe_with_its_number_of_persons():
    def get_recipe_and_shape(output_directory=None, **options):
        config = run_training(output_directory, overrides=dict(steps=1), **options).model.models[0].config
        return config.recipe_name, config.input_shape

    pairs = [make_noise(20, 2, 4, 2, seed=i) + np.float32([0, 9])[:, None, None] for i in range(9)]
    one, two = make_synthetic_data(), train.DataConfig.from_arrays(pairs, list("abc") * 3)
    assert get_recipe_and_shape("one", data=one) == ("tuned", (12, 4, 2))
    assert get_recipe_and_shape(data=two) == get_recipe_and_shape(data=two, finetune="one") == ("tuned", (12, 8, 2))
    assert get_recipe_and_shape(data=two, recipe="paper") == ("paper", (20, 4, 2))


@pytest.mark.parametrize("epochs,num_joints,expected", [(30, 4, 0), (70, 4, 0.035), (200, 4, 0.07), (200, 75, 0.008)])
def test_joint_offset_grows_with_the_epochs_and_shrinks_with_the_joints(epochs, num_joints, expected, capsys):
    overrides = dict(epochs=epochs, full_offset_epochs=100)
    clips = train.data.make_clips([make_noise(3, 1, num_joints, 2)] * 64, num_joints, 2)
    config = train.fill_defaults(train.TrainConfig(data=make_synthetic_data(), overrides=overrides))
    recipe = train.resolve_config(config, train.SkeletonSpec(num_joints, 2, num_persons=1), clips).recipe
    assert recipe.view.joint_offset == pytest.approx(expected)
    assert (f"(for {epochs} epochs" in capsys.readouterr().out) == (expected < 0.07)


@pytest.mark.parametrize("shape", [(1, 21, 2), (9, 2, 15, 3), (4, 75, 3), (9, 1, 2)])
def test_token_input_learns_any_skeleton_without_a_layout(shape, monkeypatch):
    monkeypatch.setattr(train, "MIN_LARGE_DATASET", 1)
    templates = [
        make_noise(*shape, seed=label).cumsum(axis=0) + 5 * make_noise(*shape[1:], seed=9 + label) for label in (0, 1)
    ]
    clips = [templates[i % 2] + 0.01 * make_noise(*shape, seed=20 + i) for i in range(12)]
    data_config = train.DataConfig.from_arrays(clips[:8], [0, 1] * 4, clips[8:], [0, 1] * 2)
    result = run_training(data=data_config, overrides=dict(steps=8, frames=2, rotate=(0, 0, 0)))
    assert result.model.models[0].config.input_shape[-1] == 4 * shape[-1] + 25
    assert result.metrics["top1"] == 100
