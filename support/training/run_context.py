"""What surrounds one call of train.train(): its device, process group, output directory and checkpoint."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from .. import VERSION, UsageError, data, seeding, serialization
from ..config import DataConfig, ResolvedConfig, RuntimeConfig, SkeletonSpec
from ..datasets import loader
from ..evaluation import report
from ..evaluation.provenance import get_provenance
from ..inference.model import TrainedModel
from ..serialization import Payload
from . import run_directory
from .checkpoint import Checkpointer, StageState
from .cuda_graph import CudaGraphStep
from .distributed import DistributedContext, init_distributed, resolve_device
from .flops import NetworkCost

TensorFn = Callable[[Tensor], Tensor]


class RunContext:
    # start() sets these three.
    config: ResolvedConfig
    cost: NetworkCost
    checkpointer: Checkpointer

    def __init__(self, runtime: RuntimeConfig, device: torch.device, distributed: DistributedContext) -> None:
        self.runtime, self.device, self.distributed = runtime, device, distributed
        self.stages: dict[str, StageState] = {}
        self.provenance = get_provenance()
        self.directory = directory = Path(runtime.output_directory) if runtime.output_directory else None
        self.is_finished = distributed.broadcast(directory is not None and run_directory.is_finished(directory))
        self.saved: Payload | None = None  # what the run to be resumed left behind
        if directory and distributed.broadcast((directory / "checkpoint.pt").exists()):
            self.saved = serialization.load_payload(directory / "checkpoint.pt", "checkpoint")
        elif directory and self.is_finished:
            self.saved = serialization.load_payload(directory / "model.pt", "model")
        # Recipes and split rules change between releases, and a run ends with those that it began with.
        self.old_config: ResolvedConfig | None = None
        if self.saved and self.saved["version"] != VERSION:
            self.old_config = ResolvedConfig.from_dict(self.saved["settings"])

    def load_dataset(self, config: DataConfig, reference_skeleton: SkeletonSpec | None) -> loader.LoadedDataset:
        """Under torchrun, rank 0 builds the cache and the others then open it."""
        skeleton = None
        if self.old_config:
            skeleton = self.old_config.skeleton
            config = replace(config, split_version=self.old_config.split_config.version)
        with self.distributed.main_process_first():
            dataset = loader.load_dataset(config, skeleton, None, reference_skeleton, self.runtime.num_workers)
        loader.print_summary(config, dataset)
        return dataset

    def start(self, config: ResolvedConfig, dataset: loader.LoadedDataset, cost: NetworkCost) -> None:
        """Resume the saved run, which must have this config and this data; or write a new run's first checkpoint."""
        print(
            f"{config.method}, {config.loss}, {config.recipe_name} recipe: {cost.params:,} parameters, "
            f"{cost.macs / 1e6:.1f} M MACs a view; batches of {config.recipe.batch_size}; "
            f"{self.device}, {config.precision}"
        )
        if cost.mismatch:
            print(f"note: the MACs are not counted by hand: {cost.mismatch}")
        train, test = dataset.train, dataset.test
        data_hash = serialization.hash_tensors(
            train.fingerprints.digests, train.clips.labels, test.fingerprints.digests, test.clips.labels
        )
        resume_guard = dict(classes=dataset.classes, data=data_hash, processes=self.distributed.world_size)
        path = self.directory / "checkpoint.pt" if self.directory and self.distributed.rank == 0 else None
        self.config, self.cost = config, cost
        self.checkpointer = Checkpointer(path, config, resume_guard)
        if self.saved:
            self.checkpointer.check_unchanged(self.saved)
            if self.is_finished:
                print(f"{self.directory} is already finished")
            else:
                self.checkpointer.restore(self.saved)
        elif path:
            print(f"starting a run in {self.directory}")
            self.checkpointer.save()

    def set_seed(self, *parts: object) -> None:
        seeding.set_seed(self.config.seed, *parts)

    def move_clips(self, clips: data.Clips) -> data.Clips:
        """To the device, if they fit. Otherwise batches are gathered from the memory-mapped cache on the CPU."""
        if self.runtime.stream_data:
            return clips
        if self.device.type == "cuda" and clips.poses.nbytes > torch.cuda.mem_get_info(self.device)[0] / 2:
            print("note: the clips do not fit on the GPU, so batches are built on the CPU, with no CUDA graph")
            return clips
        return clips.to(self.device)

    def wrap_module(self, module: nn.Module) -> TensorFn:
        """`module` on this run's device, and across its processes."""
        forward = self.distributed.wrap_ddp(module.to(self.device))
        # Only CUDA keeps a temporary alive until an asynchronous copy of it is done.
        return lambda x: forward(x.to(self.device, non_blocking=self.device.type == "cuda"))

    def wrap_cuda_graph(self, train_step: TensorFn, optimizer: torch.optim.Optimizer, labels: Tensor) -> TensorFn:
        """With --cuda-graph and the data on the GPU, `train_step` is replayed from a CUDA graph."""
        if self.runtime.cuda_graph and labels.is_cuda and self.distributed.world_size == 1:
            return CudaGraphStep(train_step, optimizer)
        return train_step

    def open_stage(
        self, name: str, module: nn.Module, optimizer: torch.optim.Optimizer, num_steps: int, batch_size: int
    ) -> StageState:
        self.stages[name] = StageState(
            self.checkpointer, self.distributed, name, module, optimizer, num_steps, batch_size
        )
        return self.stages[name]

    def count_samples(self) -> int:
        return sum(stage.num_steps for stage in self.stages.values()) * self.config.recipe.batch_size

    def save_results(
        self, model: TrainedModel, result: Payload, probabilities: Tensor, dataset: loader.LoadedDataset
    ) -> Payload:
        """Add the entries that describe training; then write model.pt, predictions.csv and result.json."""
        config = self.config
        stages = {name.removeprefix("pre-"): s for name, s in self.stages.items() if name != seeding.UNTRAINED_PROBE}
        validation = stages[seeding.TRAIN].validation if seeding.TRAIN in stages else []
        result = result | self.provenance | dict(
            method=config.method, loss=config.loss, recipe=config.recipe_name, seed=config.seed,
            params=self.cost.params, macs=self.cost.macs, macs_counted_by="torch" if self.cost.mismatch else "hand",
            seconds=round(time.monotonic() - self.checkpointer.start_time, 1),
            steps={name: stage.step for name, stage in stages.items()},
            curves={name: downsample_curve(stage.losses.cpu()) for name, stage in stages.items()},
            validation_curve=[list(point) for point in validation],
            settings=asdict(config), device=str(self.device), threads=self.checkpointer.num_threads,
            processes=self.distributed.world_size,
        )  # fmt: skip
        model.resume_guard = self.checkpointer.resume_guard
        if self.directory:
            model.save(self.directory / "model.pt")
            report.write_results(self.directory, result, probabilities, dataset)
            print(
                f"saved model.pt, result.json and predictions.csv in {self.directory} after {result['seconds']:.0f} s"
            )
        return result


def downsample_curve(losses: Tensor) -> list[float]:
    return [round(float(chunk.mean()), 4) for chunk in losses.tensor_split(min(200, len(losses)))]


@contextmanager
def open_run(runtime: RuntimeConfig, has_subruns: bool = False) -> Iterator[RunContext]:
    """Select the device, join torchrun's process group, lock the output directory and read its checkpoint."""
    device = resolve_device(runtime.device)
    if runtime.cuda_graph and (device.type != "cuda" or runtime.stream_data):
        raise UsageError("--cuda-graph needs the clips on a CUDA device")
    with init_distributed(device) as distributed, ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())  # a resumed run sets its own count
        if runtime.output_directory and distributed.rank == 0:
            directory = Path(runtime.output_directory)
            stack.enter_context(run_directory.lock_output_directory(directory, runtime.resume, has_subruns))
        yield RunContext(runtime, device, distributed)
