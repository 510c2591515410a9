"""Holdouts, validation sets, groups and folds."""

import csv
import itertools
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from dataset_utils import count_clips, load_custom, write_clips
from torch.testing import assert_close
from utils import load_weights, make_noise, run_cli, write_file, write_synthetic_dataset

from support import UsageError
from support.config import LEAVE_ONE_GROUP_OUT, DataConfig, SplitConfig
from support.datasets import splits
from support.datasets.loader import load_dataset
from support.datasets.manifest import ClipMetadata

QUICK_RUN = "--dataset custom --data d --method conmlp --loss ce --width 16 --steps 10"
SUBJECTS = ["anna", "bob", "carl", "dora", "emil"]


def read_scored_paths(output_directory):
    _, *rows = csv.reader(Path(output_directory, "predictions.csv").read_text("utf-8-sig").splitlines())
    return [Path(row[0]) for row in rows]


def get_subjects(paths):
    return {(Path(path).parts[-3], Path(path).name.partition("_")[0]) for path in paths}


def write_subjects(directory, subjects):
    for (offset, label), subject, take in itertools.product(enumerate("abc"), subjects, range(2)):
        path = f"{directory}/{label}/{subject}_{take}.npy"
        write_file(path, make_noise(5, 4, 2, seed=zlib.crc32(path.encode())) + offset)


def test_dataset_without_a_test_set_is_split_by_class():
    write_synthetic_dataset("d", count=10)
    first, moved = load_custom("d"), load_custom(shutil.copytree("d", "e"))
    assert first.test.clips.labels.tolist() == [0, 0, 1, 1, 2, 2]
    assert "stratified" in first.notes[-1]
    assert torch.equal(first.test.fingerprints.digests, moved.test.fingerprints.digests)
    assert not set(first.train.names) & set(first.test.names)


@pytest.mark.parametrize("by_pattern", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_groups_stay_in_one_subset_and_folds_cover_every_clip_once(seed, by_pattern):
    rng = np.random.default_rng(seed)
    labels, groups = torch.tensor(rng.integers(4, size=120)), rng.integers(rng.integers(6, 40), size=120)
    metadata = [
        ClipMetadata(0, "train", path=f"x/p{group}_{i}", subject="" if by_pattern else str(group))
        for i, group in enumerate(groups)
    ]

    def split_clips(**options):
        config = SplitConfig(group=r"p(\d+)_\d+" if by_pattern else "", **options)
        masks = splits.split_dataset(labels, metadata, {"train"}, config)
        assert masks.scored.any()
        assert not set(groups[masks.train]) & set(groups[masks.scored])
        return masks

    test, validation = split_clips(), split_clips(validate=True)
    assert (test.train ^ test.scored).all()
    assert 8 <= test.scored.sum() <= 40
    assert torch.equal(validation.train ^ validation.scored, test.train)  # the test set is not used
    assert len(labels[validation.train].unique()) == 4
    for folds, fold_count in [(3, 3), (LEAVE_ONE_GROUP_OUT, len(set(groups)))]:
        assert (sum(split_clips(folds=folds, fold=k + 1).scored.int() for k in range(fold_count)) == 1).all()


@pytest.mark.parametrize("seed", range(10))
def test_every_class_with_two_recordings_is_in_both_subsets(seed):
    rng = np.random.default_rng(seed)
    recording_counts = rng.integers(1, 7, size=21)
    recording_labels = np.arange(21).repeat(recording_counts)
    recordings = np.arange(len(recording_labels)).repeat(rng.integers(1, 30, size=len(recording_labels)))
    labels = torch.tensor(recording_labels[recordings])
    metadata = [ClipMetadata(0, "train", str(recording)) for recording in recordings]
    masks = splits.split_dataset(labels, metadata, {"train"}, SplitConfig())
    assert labels[masks.scored].unique().tolist() == np.flatnonzero(recording_counts > 1).tolist()
    assert len(labels[masks.train].unique()) == 21
    assert not set(recordings[masks.train]) & set(recordings[masks.scored])


def test_folds_are_stratified():
    labels = torch.tensor([0] * 30 + [1] * 6)
    folds = splits.assign_stratified_group_folds(labels, torch.arange(36), 3)
    assert [labels[folds == k].bincount().tolist() for k in range(3)] == [[10, 2]] * 3


def test_only_recording_of_a_class_trains():
    labels = torch.tensor([0] * 30 + [1] * 6)
    metadata = [ClipMetadata(0, "train", recording=str(min(i, 30) // 3)) for i in range(36)]
    scored = splits.split_dataset(labels, metadata, {"train"}, SplitConfig()).scored
    assert not scored[30:].any()
    assert sorted(scored[:30].view(10, 3).sum(dim=1).tolist()) == [0] * 8 + [3, 3]


def test_subjects_are_ignored_if_each_class_has_only_one():
    write_clips("{0}/subject{0}_{1}.npy", [1, 2], range(5))
    assert count_clips(load_custom("d")) == (8, 2)


def test_split_version_1_keeps_the_split_of_saved_runs():
    write_clips("subject{}/{}/{}.npy", range(5), ["nod", "wave"], range(2))
    names = ["/".join(Path(name).parts[-3:]) for name in load_custom("d", split_version=1).test.names]
    assert names == ["subject1/nod/0.npy", "subject1/nod/1.npy", "subject1/wave/1.npy", "subject4/wave/1.npy"]


def test_validation_never_scores_or_trains_on_the_test_set(capsys):
    write_subjects("d/train", SUBJECTS)
    write_subjects("d/test", ["zoe"])
    result = run_cli(f"{QUICK_RUN} --validate --group [a-z]+_ --out o")
    assert (result["scored"], result["train_clips"], result["total"]) == ("validation", 24, 6)
    assert [subset for subset, _ in get_subjects(read_scored_paths("o"))] == ["train"]
    assert [step for step, _ in result["validation_curve"]] == list(range(1, 11))
    assert result["validation_curve"][-1][1] == result["top1"]
    assert "on the validation" in capsys.readouterr().out
    assert run_cli("--eval --validate --checkpoint o")["confusion"] == result["confusion"]
    run_cli("--eval --checkpoint o --out test")
    assert get_subjects(read_scored_paths("test")) == {("test", "zoe")}


def test_val_directory_is_scored_without_changing_the_weights():
    for subset, subjects in dict(train=SUBJECTS, val=["yves"], test=["zoe"]).items():
        write_subjects(f"d/{subset}", subjects)
    run_cli(f"{QUICK_RUN} --validate --out validated")
    run_cli(f"{QUICK_RUN} --out tested")
    assert get_subjects(read_scored_paths("validated")) == {("val", "yves")}
    assert_close(load_weights("validated"), load_weights("tested"), atol=0, rtol=0)


def test_validated_model_keeps_its_held_out_test_clips():
    write_subjects("d", SUBJECTS)
    run_cli(f"{QUICK_RUN} --group [a-z]+_ --out plain")
    run_cli(f"{QUICK_RUN} --group [a-z]+_ --validate --out validated")
    run_cli("--eval --checkpoint validated --out evaluated")
    run_cli("--probe plain --out probed")
    assert read_scored_paths("evaluated") == read_scored_paths("probed") == read_scored_paths("plain")
    assert not set(read_scored_paths("validated")) & set(read_scored_paths("plain"))


def test_benchmark_validates_on_a_training_subject():
    dataset = load_dataset(DataConfig(validate=True))
    assert (count_clips(dataset), dataset.is_official_split) == ((400, 100), False)
    (subject,) = {int(name[5:7]) for name in dataset.test.names}
    assert subject % 2 == 1


@pytest.mark.parametrize(
    "options,cause",
    [
        (dict(group="[a-z]+_"), "'bob_' is in both subsets"),
        (dict(group="anna"), "matches nothing in train/a/bob"),
        (dict(group="[a-z]+_", folds=3, fold=1), "2 groups cannot make 3 folds"),
    ],
)
def test_groups_that_cannot_be_separated_are_rejected(options, cause):
    write_subjects("d/train", ["anna", "bob"])
    write_subjects("d/test", ["bob"])
    with pytest.raises(UsageError, match=cause):
        load_custom("d", **options)


def test_leave_one_group_out_divides_only_the_training_set():
    write_subjects("d/train", ["anna", "bob"])
    write_subjects("d/test", ["bob"])
    summary = run_cli(f"{QUICK_RUN} --group [a-z]+_ --folds groups --out o")
    assert len(summary["runs"]) == 2
    assert get_subjects(read_scored_paths("o/seed0-fold2")) == {("train", "bob")}
