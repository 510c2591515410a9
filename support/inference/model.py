"""A network with its config, class names and auxiliary heads: the content of model.pt."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import UsageError, data, seeding, serialization
from ..config import ResolvedConfig
from ..console import ProgressBar
from ..datasets.duplicates import Fingerprints
from ..datasets.skeleton import center_and_scale
from ..serialization import Payload
from .ood import OODDetector
from .proposal_head import ProposalHead

BATCH_NORM_CLIPS = 512
REFERENCE_TOLERANCE = 2e-4  # relative. Other CPUs and versions of torch differ by about 1e-6


class EncoderOutput(NamedTuple):
    """Each is the mean over a clip's views."""

    logits: Tensor  # (N, K)
    features: Tensor  # (N, D): the classifier's input
    in_distribution_score: Tensor  # (N,): from 1 down to 0.01, for a clip unlike any training clip


@dataclass
class TrainedModel:
    network: Any  # an nn.Module with a linear `classifier`
    config: ResolvedConfig
    classes: list[str]
    train_fingerprints: Fingerprints
    data_paths: list[str]  # where the training clips came from, for --eval
    ood_detector: OODDetector | None = None  # a model of format 1 has neither of these two
    proposal_head: ProposalHead | None = None
    reference: dict[str, Tensor] = field(default_factory=dict)  # see record_reference(). Empty before format 3
    resume_guard: Payload = field(default_factory=dict)  # so that --resume can check a run that has no checkpoint
    path: str = ""  # that it was loaded from

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def hash_weights(self) -> str:
        return serialization.hash_tensors(*self.network.state_dict().values())

    def make_clips(self, arrays: Iterable[np.ndarray]) -> data.Clips:
        """Arrays (T, M, J, C) of the model's skeleton, centered and scaled as the training clips were."""
        skeleton = self.config.skeleton
        return data.make_clips(arrays, skeleton.num_joints, skeleton.num_coords, partial(center_and_scale, skeleton))

    def get_batch_size(self, num_views: int, limit: int) -> int:
        """Up to `limit` clips, but fewer if a value for each pair of joints in each frame would exceed 100 MB."""
        T, *rest = self.config.input_shape
        return max(1, min(limit, 25 * 10**6 // (num_views * T * rest[0] * math.prod(rest[:-1]))))

    @torch.no_grad()
    def encode(self, clips: data.Clips, make_batch: Callable[[Tensor], Tensor] | None = None) -> EncoderOutput:
        """In float32, through the network's own forward().

        It averages each clip's scoring views, unless `make_batch` gives one view (B, ...) for an index (B,).
        """
        device, classifier, view = self.device, self.network.classifier, self.config.view
        num_views = 1 if make_batch else view.views
        is_sgn_on_cpu = len(self.config.input_shape) == 3 and device.type == "cpu"
        batch_size = self.get_batch_size(num_views, 40 // num_views if is_sgn_on_cpu else 128)  # to fit the CPU's cache
        # Allocated once. Small results, kept among a batch's large temporaries, would fragment the heap.
        shapes = [(len(self.classes),), (classifier.in_features,), ()]
        output = EncoderOutput(*(torch.ones(len(clips), *shape, device=device) for shape in shapes))
        progress = ProgressBar("encoding", len(clips))
        for start in range(0, len(clips), batch_size):
            end = min(start + batch_size, len(clips))
            index = torch.arange(start, end, device=clips.labels.device)
            x = make_batch(index)[:, None] if make_batch else data.scoring_views(clips, index, view)
            for table, rows in zip(output, self.encode_views(x.to(device)), strict=True):
                table[start:end] = rows
            progress.update(end)
        return output

    def encode_views(self, x: Tensor) -> EncoderOutput:
        """One batch (B, V, ...)."""
        if self.network.training:
            self.network.eval()  # BatchNorm uses its stored statistics, so the rest of the batch does not matter
        features = list[Tensor]()
        with self.network.classifier.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
            logits = self.network(x.flatten(0, 1))
        logits, mean_features = (y.view(-1, x.shape[1], y.shape[1]).mean(dim=1) for y in (logits, features.pop()))
        return EncoderOutput(
            logits, mean_features, self.ood_detector(x) if self.ood_detector else torch.ones_like(logits[:, 0])
        )

    def make_augmented_batch(self, clips: data.Clips, index: Tensor) -> Tensor:
        """At the strength with which training ended."""
        return data.make_batch(clips, index, self.config.view, strength=self.config.recipe.final_strength)

    def encode_augmented(self, clips: data.Clips) -> Tensor:
        """(N, D): the features of one augmented view of each clip."""
        return self.encode(clips, partial(self.make_augmented_batch, clips)).features

    def update_batch_norm(self, clips: data.Clips) -> None:
        """Recompute BatchNorm's statistics on a sample of augmented training clips."""
        seeding.set_seed(self.config.seed, seeding.BATCH_NORM)
        indices = torch.randint(len(clips), (BATCH_NORM_CLIPS,), device=clips.labels.device)
        batch_size = 2 ** int(math.log2(max(2, self.get_batch_size(1, 64))))
        batches = (self.make_augmented_batch(clips, index) for index in indices.split(batch_size))
        torch.optim.swa_utils.update_bn(batches, self.network, self.device)

    def record_reference(self, clips: data.Clips) -> None:
        """model.pt holds weights and not code. So keep one input and its output, by which to detect edited code.

        The input is the mean of up to 32 training clips. Its odd length keeps every sampling time off a frame boundary.
        """
        index = torch.arange(0, len(clips), math.ceil(len(clips) / 32), device=clips.labels.device)
        view = data.View(15, self.config.skeleton.num_persons, shared_center=True, views=1)
        clip = data.scoring_views(clips, index, view).mean(dim=(0, 1)).cpu()  # (T, M, J, C)
        self.reference = dict(input=clip, output=self.compute_reference_output(clip))

    def compute_reference_output(self, clip: Tensor) -> Tensor:
        """Always on the CPU: a GPU's TF32 convolutions would exceed the tolerance."""
        network = self.network if self.device.type == "cpu" else copy.deepcopy(self.network).cpu()
        clips = data.make_clips([clip.numpy()], clip.shape[2], clip.shape[3], center_fn=lambda poses, _: poses)
        view = replace(self.config.view, motion_sampling=0)  # with it, rounding could select another frame
        config = replace(self.config, recipe=replace(self.config.recipe, view=view))
        logits, features, _ = replace(self, network=network, config=config, ood_detector=None).encode(clips)
        return torch.cat([logits[0], features[0]])

    def check_reference(self) -> None:
        if not self.reference or not self.reference["output"].isfinite().all():
            return
        expected, actual = self.reference["output"], self.compute_reference_output(self.reference["input"])
        error = float((actual - expected).norm() / expected.norm().clamp(min=1e-12))
        if not error <= REFERENCE_TOLERANCE:
            raise UsageError(
                f"{self.path}: the current code does not reproduce this model's stored reference output (relative "
                f"error {error:.1e}). The network or data.py was edited: restore its code, or train again"
            )

    def save(self, path: Path) -> None:
        def get_cpu_state(module: torch.nn.Module | None) -> Payload | None:
            return None if module is None else {key: tensor.cpu() for key, tensor in module.state_dict().items()}

        serialization.save_payload(
            path, "model", weights=get_cpu_state(self.network), settings=asdict(self.config), classes=self.classes,
            train_fingerprints=self.train_fingerprints._asdict(), paths=self.data_paths,
            ood_detector=get_cpu_state(self.ood_detector), proposal_head=get_cpu_state(self.proposal_head),
            reference=self.reference, resume_guard=self.resume_guard,
        )  # fmt: skip

    @staticmethod
    def from_payload(payload: Payload, path: str, network: torch.nn.Module, config: ResolvedConfig) -> TrainedModel:
        """The inverse of save(), on the CPU. `network` is newly constructed from `config`."""
        network.load_state_dict(payload["weights"])
        fingerprints = Fingerprints(**payload["train_fingerprints"])
        model = TrainedModel(network.eval(), config, payload["classes"], fingerprints, payload["paths"], path=path)
        model.reference, model.resume_guard = payload.get("reference", {}), payload.get("resume_guard", {})
        if payload.get("ood_detector"):
            model.ood_detector = OODDetector(**payload["ood_detector"])
        if payload.get("proposal_head"):
            state = payload["proposal_head"]
            model.proposal_head = ProposalHead(state["sizes"], state["mean"], state["scale"], len(model.classes))
            model.proposal_head.eval().load_state_dict(state)
        return model

    def to(self, device: str | torch.device) -> TrainedModel:
        """In place. The proposal head stays on the CPU, with the detector's buffers."""
        self.network.to(device)
        if self.ood_detector:
            self.ood_detector.to(device)
        return self
