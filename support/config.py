"""The configuration of a run, as frozen dataclasses. Each validates its own fields.

    TrainConfig       the request: method, loss, recipe name and overrides, with a DataConfig and a RuntimeConfig
    ResolvedConfig    everything that determines the weights, apart from the clips. It is saved, and compared on resume

Error messages give the command-line flag, and the field's name where that differs.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from . import UsageError, check_choice, data

LEAVE_ONE_GROUP_OUT = -1  # the value of `folds` that gives each group its own fold
SPLIT_VERSION = 2  # of the default split rules. Runs of file formats 1 and 2 have version 1, and keep their split


def check_range(name: str, value: object, low: float, high: float, kind: type = float) -> None:
    """Raise a UsageError unless `value` is a number of type `kind` in [low, high]."""
    try:
        data.check_range(name, value, low, high, kind)
    except ValueError as error:
        raise UsageError(str(error)) from None


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of training. train.py defines the papers' recipes and the tuned one."""

    view: data.View  # how a clip is sampled and augmented
    optimizer: str  # a key of train.OPTIMIZERS
    lr: float  # the base learning rate, which the schedule multiplies
    weight_decay: float
    schedule: str  # a key of train.SCHEDULES
    batch_size: int
    epochs: int = 0  # the run lasts for the longest of `epochs`, `steps` and `length_factor`
    steps: int = 0
    smoothing: float = 0.0  # label smoothing, for cross-entropy
    temperature: float = 0.07  # for the contrastive losses; ConMLP 4.2
    dropout: float = 0.2  # in the SGNs' frame module, or in ConMLP's encoder
    normalize_input: bool = False  # standardize each of ConMLP's inputs
    augment_probe: bool = False  # train the linear probe on augmented clips
    mlp_head: bool = False  # give the projection head a hidden layer
    length_factor: float = 0.0  # this times N^(2/3) steps for N clips, so that a larger dataset gets fewer epochs
    augment_decay: float = 0.0  # the augmentation's strength falls linearly from 1 by this much
    # Joint offsets help a run that sees each clip often, and harm one that does not. So view.joint_offset is 0 up to
    # 40% of this many epochs, and then grows linearly to the recipe's value. 0 leaves it alone.
    full_offset_epochs: int = 0

    def __post_init__(self) -> None:
        check_range("lr", self.lr, 1e-12, 1e30)
        check_range("weight_decay", self.weight_decay, 0, 1e6)
        check_range("batch_size", self.batch_size, 2, 10**6, int)
        check_range("epochs", self.epochs, 0, 10**5, int)
        check_range("steps", self.steps, 0 if self.epochs else 1, 10**8, int)
        check_range("smoothing", self.smoothing, 0, 0.99)
        check_range("temperature", self.temperature, 1e-6, 1e30)
        check_range("dropout", self.dropout, 0, 0.99)
        check_range("length_factor", self.length_factor, 0, 1e4)
        check_range("augment_decay", self.augment_decay, 0, 1)
        check_range("full_offset_epochs", self.full_offset_epochs, 0, 10**5, int)

    @property
    def final_strength(self) -> float:
        """Of the augmentation, when training ends."""
        return 1 - self.augment_decay

    def get_num_steps(self, num_clips: int) -> int:
        steps_per_epoch = max(1, num_clips // self.batch_size)
        return max(self.steps, self.epochs * steps_per_epoch, round(self.length_factor * num_clips ** (2 / 3)))


@dataclass(frozen=True)
class SkeletonSpec:
    """What a dataset's clips have in common. It is inferred from the training clips, and saved with the model."""

    num_joints: int
    num_coords: int
    joint_names: list[str] | None = None  # None if the files name no joints
    kinect: bool = False  # a benchmark's skeleton: in meters, with joint 1 at mid-spine
    num_persons: int = 2  # with 1, only a clip's main person is used
    axes: tuple[int, ...] = ()  # the permutation of the files' coordinates that makes y vertical; () if it is already
    format_spec: str = ""  # the --values with which the training files were read
    min_score: float = 0.1  # a joint with a lower score, or a score of 0, is missing. Formats 1 and 2 have 0


@dataclass(frozen=True)
class SplitConfig:
    """The fields of a DataConfig that determine which clips train and which are scored."""

    validate: bool = False
    group: str = ""
    folds: int = 0
    fold: int = 0
    train_all: bool = False
    version: int = SPLIT_VERSION


class ClipArrays(NamedTuple):
    """A dataset in memory: see DataConfig.from_arrays."""

    train_clips: Sequence[Any]
    train_labels: Sequence[Any]
    test_clips: Sequence[Any] | None
    test_labels: Sequence[Any] | None
    groups: Sequence[Any] | None


@dataclass(frozen=True)
class DataConfig:
    """Which clips, and how they are split. An empty field takes the pretrained model's value, or else the default."""

    dataset: str = ""  # a key of data.BENCHMARKS, or "custom". Default: "uiprmd"
    split: str | None = None  # a benchmark's protocol. Default: its first
    paths: Sequence[str] = ()  # --data: directories, zips, or one file of clips. One str or Path is accepted too
    format_spec: str = ""  # --values: what the numbers in an ambiguous file are
    layout: str = ""  # how the joints connect: a key of layouts.LAYOUTS, or a JSON file
    validate: bool = False  # score a subset held out of the training set, and not the test set
    group: str = ""  # a regular expression: clips whose paths give the same match stay in one subset
    folds: int = 0  # the number of cross-validation folds, or LEAVE_ONE_GROUP_OUT; 0 for none
    fold: int = 0  # which of them is scored, from 1. run_experiment() sets it
    train_all: bool = False  # train on every clip, and score none
    split_version: int = SPLIT_VERSION
    arrays: ClipArrays | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        paths = [self.paths] if isinstance(self.paths, str | os.PathLike) else self.paths
        object.__setattr__(self, "paths", tuple(map(os.fspath, paths)))
        object.__setattr__(self, "layout", os.fspath(self.layout))
        if self.dataset:
            check_choice("--dataset", self.dataset, [*data.BENCHMARKS, "custom"])
        if self.folds not in (0, LEAVE_ONE_GROUP_OUT):
            check_range("--folds", self.folds, 2, 1000, int)
        check_range("fold", self.fold, 0, 10**6 if self.folds == LEAVE_ONE_GROUP_OUT else self.folds, int)
        if self.train_all and (self.validate or self.folds or self.group):
            raise UsageError("--train-all holds out no clips, so it excludes --validate, --folds and --group")
        try:
            re.compile(self.group)
        except re.error as error:
            raise UsageError(f"--group {self.group}: {error}") from None

    @classmethod
    def from_arrays(
        cls,
        train_clips: Sequence[Any],
        train_labels: Sequence[Any],
        test_clips: Sequence[Any] | None = None,
        test_labels: Sequence[Any] | None = None,
        groups: Sequence[Any] | None = None,
        layout: str | Path | None = None,
        **options: Any,
    ) -> Self:
        """A custom dataset in memory. Each clip is (T, J, C) or (T, M, J, C); each label is a name or a number.

        Without test clips, about 20% of the training clips are held out. Training clips with the same entry in
        `groups`, such as a subject ID, stay in one subset. `options` are other fields, such as validate=True.
        """
        if (test_clips is None) != (test_labels is None):
            raise UsageError("test_clips and test_labels must be passed together")
        for name, values, clips in [
            ("train_labels", train_labels, train_clips),
            ("test_labels", test_labels, test_clips),
            ("groups", groups, train_clips),
        ]:
            if values is not None and clips is not None and len(values) != len(clips):
                raise UsageError(f"{name}: expected one entry for each of {len(clips)} clips, got {len(values)}")
        arrays = ClipArrays(train_clips, train_labels, test_clips, test_labels, groups)
        return cls("custom", layout=os.fspath(layout or ""), arrays=arrays, **options)

    @property
    def split_config(self) -> SplitConfig:
        return SplitConfig(self.validate, self.group, self.folds, self.fold, self.train_all, self.split_version)

    def with_defaults(self) -> DataConfig:
        """Fill in the dataset, its split and its paths, and check that they fit together."""
        dataset = self.dataset or "uiprmd"
        if dataset == "uiprmd" and self.paths:
            raise UsageError(f"--data needs a --dataset: {', '.join(list(data.BENCHMARKS)[1:])} or custom")
        for path in self.paths:
            if not Path(path).expanduser().exists():
                raise UsageError(f"{path}: no such file or directory; name the clips with --data")
        if dataset == "custom":
            if len(self.paths) + (self.arrays is not None) != 1:
                raise UsageError("--dataset custom needs --data with exactly one path, or DataConfig.from_arrays()")
            return self
        splits = data.BENCHMARKS[dataset].splits
        split = self.split or next(iter(splits))
        if split not in splits:
            raise UsageError(f"{dataset} has no split {split}; it has {', '.join(splits)}")
        if self.group and not (self.validate or self.folds):
            raise UsageError("--group has no effect on a benchmark's own split; it goes with --validate or --folds")
        return replace(self, dataset=dataset, split=split)


@dataclass(frozen=True)
class RuntimeConfig:
    """Where and how a run executes."""

    device: str = "auto"  # such as "cpu" or "cuda:1". "auto" is CUDA if it is available
    output_directory: str | Path | None = None  # --out. With None, nothing is written
    resume: bool = False  # continue from the checkpoint in output_directory
    precision: str | None = None  # of training: "fp32" or "bf16". Default: bf16 on a CPU that has it natively
    num_workers: int = os.process_cpu_count() or 1  # --workers: processes that parse files
    disable_fast_paths: bool = False  # --plain: leave out support/speed.py
    stream_data: bool = False  # keep the clips on the CPU even if they fit on the GPU
    cuda_graph: bool = False  # replay each training step from a CUDA graph

    def __post_init__(self) -> None:
        if self.precision is not None:
            check_choice("--precision", self.precision, ["fp32", "bf16"])
        check_range("--workers", self.num_workers, 1, 1024, int)
        if self.resume and self.output_directory is None:
            raise UsageError("resume needs the output_directory of the interrupted run")


@dataclass(frozen=True)
class TrainConfig:
    """A request to train. An empty field takes the pretrained model's value, or else the default."""

    method: str = ""  # a key of train.METHODS. Default: "sgn_sha"
    loss: str = ""  # a key of train.LOSSES. Default: the method's
    recipe: str = ""  # "paper" or "tuned". Default: "paper" on the papers' benchmarks, else "tuned"
    data: DataConfig = field(default_factory=DataConfig)
    overrides: Mapping[str, Any] = field(default_factory=dict)  # fields of Recipe and data.View: {"steps": 400}
    seed: int = 0
    heads: int | None = None  # SGN-SHA's attention heads. Default: 1
    width: int | None = None  # of ConMLP's layers. Default: 256
    label_fraction: float = 1.0  # --labels: the fraction of training clips whose labels are used
    finetune: str | Path | None = None  # a model.pt from which to initialize the weights
    probe: str | Path | None = None  # a model.pt whose encoder is frozen: only a linear classifier is trained
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)

    def __post_init__(self) -> None:
        if not isinstance(self.data, DataConfig):
            raise UsageError(f"data: expected a DataConfig, got {type(self.data).__name__}")
        check_range("--seed", self.seed, 0, 2**62, int)
        check_range("--labels (label_fraction)", self.label_fraction, 1e-6, 1)
        if self.heads is not None:
            check_range("--heads", self.heads, 1, 5, int)
        if self.width is not None:
            check_range("--width", self.width, 1, 16384, int)
        if self.finetune and self.probe:
            raise UsageError("--finetune and --probe exclude each other")
        if {"epochs", "steps"} <= self.overrides.keys():
            raise UsageError("--epochs and --steps exclude each other")


@dataclass(frozen=True)
class ResolvedConfig:
    method: str
    loss: str
    recipe_name: str
    recipe: Recipe  # adapted to the data, with the overrides applied
    dataset: str
    split: str | None
    skeleton: SkeletonSpec
    heads: int = 1
    width: int = 256
    label_fraction: float = 1.0
    seed: int = 0
    precision: str = "fp32"
    disable_fast_paths: bool = False
    init_from: str = "scratch"  # or "finetune" or "probe", followed by a hash of the pretrained weights
    split_config: SplitConfig = SplitConfig()

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """The inverse of dataclasses.asdict()."""
        view = data.View(**saved["recipe"]["view"])
        nested = dict(
            recipe=Recipe(**{**saved["recipe"], "view": view}),
            skeleton=SkeletonSpec(**saved["skeleton"]),
            split_config=SplitConfig(**saved["split_config"]),
        )
        return cls(**{**saved, **nested})

    @property
    def view(self) -> data.View:
        return self.recipe.view

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one view of a clip: (T, J, C), or (T, M, J, C) if the view has an axis of persons."""
        return self.view.get_shape(self.skeleton.num_joints, self.skeleton.num_coords)

    @property
    def edges(self) -> list[tuple[int, int]]:
        """(joint, parent) for each bone. With concatenated persons, the second one's joints follow the first's."""
        bones = [(joint, parent) for joint, parent in enumerate(self.view.parents) if joint != parent]
        offsets = range(0, self.input_shape[-2], self.skeleton.num_joints)
        return [(offset + joint, offset + parent) for offset in offsets for joint, parent in bones]
