"""From a named recipe to the one that runs: adapted to the data, and then overridden. Every change is printed."""

import math
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import UsageError, data, layouts
from ..config import Recipe, ResolvedConfig, SkeletonSpec, TrainConfig
from ..inference.model import TrainedModel
from .distributed import resolve_device

# These follow from the method and the data, and cannot be overridden.
FIXED_FIELDS = {"view", "num_persons", "zero_pad", "concat_persons", "parents", "flip_indices"}
# These determine what a network's input means, so fine-tuning keeps them.
INPUT_FIELDS = (
    "frames", "relative", "stream", "shared_center", "concat_persons", "motion_sampling", "sorted_features",
    "interpolate", "tubelet", "bones", "distances", "deviation", "trim_idle",
)  # fmt: skip


def get_override_fields() -> dict[str, Any]:
    """The type of each field that an override may set."""
    return {field.name: field.type for field in fields(Recipe) + fields(data.View) if field.name not in FIXED_FIELDS}


def replace_fields(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """dataclasses.replace(), for the fields of a recipe and of its view."""
    view_changes = {name: value for name, value in changes.items() if hasattr(recipe.view, name)}
    recipe_changes = {name: value for name, value in changes.items() if name not in view_changes}
    try:
        return replace(recipe, view=replace(recipe.view, **view_changes), **recipe_changes)
    except ValueError as error:
        raise UsageError(str(error)) from None


def apply_overrides(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    types, changes = get_override_fields(), {}
    for name, value in overrides.items():
        if name not in types:
            raise UsageError(f"--set (overrides): unknown field {name!r}; valid fields: {', '.join(types)}")
        if types[name] is bool and not isinstance(value, bool):
            raise UsageError(f"{name}: expected true or false, got {value!r}")
        if hasattr(value, "tolist"):  # a checkpoint may hold plain values only
            value = value.tolist()
        changes[name] = tuple(value) if isinstance(value, list) else value
    if changes.keys() & {"epochs", "steps"}:  # either one is then the length of the run
        changes = dict(epochs=0, steps=0, length_factor=0.0) | changes
    return replace_fields(recipe, changes)


def check_overrides(
    config: TrainConfig, recipe: Recipe, constructor_args: Collection[str], contrastive: bool, mlp_head: bool
) -> None:
    """An override that has no effect is a mistake, and silence would hide it."""
    view = recipe.view
    has_effect = {name: name in constructor_args for name in ("heads", "width", "dropout")}
    has_effect |= dict(normalize_input="standardise" in constructor_args, mlp_head=contrastive and not mlp_head)
    has_effect |= dict(temperature=contrastive, augment_probe=contrastive, smoothing=not contrastive)
    has_effect |= dict.fromkeys(["warp", "motion_sampling", "views"], not view.zero_pad)
    has_effect |= dict(relative=not view.stream.startswith("bone"), mirror_views=view.mirror or not view.mirror_views)
    has_effect |= dict(trim_idle=view.motion_sampling > 0 or not view.trim_idle)
    for name, value in {"heads": config.heads, "width": config.width, **config.overrides}.items():
        if value is not None and not has_effect.get(name, True):
            raise UsageError(f"{name} has no effect on {config.method} with {config.loss} and these flags")
    if config.data.layout:
        layouts.load_layout(config.data.layout)


def find_layout(config: TrainConfig, skeleton: SkeletonSpec, pretrained: ResolvedConfig | None) -> data.JointLayout:
    """From --layout; or else from the pretrained model, the benchmark, or the joints' names."""
    inferred, name = layouts.infer_layout(skeleton.joint_names or []), config.data.layout
    if name:
        layout = layouts.load_layout(name)
        if len(layout.parents) != skeleton.num_joints:
            raise UsageError(
                f"--layout {name} has {len(layout.parents)} joints, but the clips have {skeleton.num_joints}"
            )
        if inferred.flip_indices not in ((), layout.flip_indices):
            raise UsageError(f"--layout {name} pairs other joints than their names do; leave it out, and they decide")
        return layout
    if pretrained and pretrained.view.parents:
        old = pretrained.skeleton
        if (old.num_joints, old.joint_names) == (skeleton.num_joints, skeleton.joint_names):
            return data.JointLayout(pretrained.view.parents, pretrained.view.flip_indices)
    return data.BENCHMARKS[config.data.dataset].layout if skeleton.kinect else inferred


def adapt_recipe(
    recipe: Recipe,
    config: TrainConfig,
    skeleton: SkeletonSpec,
    clips: data.Clips | None,
    pretrained: TrainedModel | None,
    demo_steps: int,
) -> Recipe:
    """Change the recipe only where the training clips need it. Without clips, a benchmark's largest stands in."""

    def adapt(reason: str, **changes: Any) -> None:
        nonlocal recipe
        for name, value in changes.items():
            old_value = getattr(recipe.view if hasattr(recipe.view, name) else recipe, name)
            if old_value != value and name not in config.overrides:
                print(f"recipe: {name} {old_value} -> {value} ({reason})")
        recipe = replace_fields(recipe, changes)

    dataset = config.data.dataset
    if recipe.view.num_persons is None:
        adapt("as the training clips have", num_persons=skeleton.num_persons)
    recipe = replace_fields(recipe, find_layout(config, skeleton, pretrained.config if pretrained else None)._asdict())
    if recipe.view.num_persons and not dataset.startswith("ntu"):
        adapt("as the training clips have", num_persons=skeleton.num_persons)
        if recipe.view.zero_pad:
            longest = data.BENCHMARKS[dataset].shape[0] if clips is None else int(clips.clip_ranges[:, 1].max())
            adapt("the longest training clip", frames=min(longest, recipe.view.frames))
    if skeleton.num_coords == 2:
        x, y, z = recipe.view.rotate
        adapt("a 2D pose rotated past 90 degrees is its mirror image", rotate=(x, min(y, 1.05), z))

    if pretrained and config.recipe == pretrained.config.recipe_name:
        old, reason = pretrained.config.view, "as in the pretrained model"
        adapt(reason, **{name: getattr(old, name) for name in INPUT_FIELDS})
        can_add_person = old.concat_persons and not config.probe  # an SGN that continues to learn
        if not (can_add_person and recipe.view.num_persons == 2):
            adapt(reason, num_persons=old.num_persons)
        adapt(reason, normalize_input=pretrained.config.recipe.normalize_input)
        if config.probe and not old.mirror:
            adapt(reason, mirror=False)

    if not recipe.view.parents:
        adapt("the joints' parents are unknown: see --layout", bones=False)
    if not recipe.view.flip_indices:
        adapt("the left and right joints are unknown: see --layout", mirror=False)
    elif recipe.view.mirror and clips is not None and not is_flip_label_preserving(clips, recipe.view.flip_indices):
        adapt("mirroring would turn one class into another", mirror=False)

    if dataset == "uiprmd" and not config.probe and not config.overrides.keys() & {"epochs", "steps"}:
        # 0.93^epoch would end so short a run with the learning rate still high, and the score noisy.
        schedule = "cosine" if recipe.schedule == "exponential" else recipe.schedule
        adapt("a short demo on the built-in data", epochs=0, length_factor=0, steps=demo_steps, schedule=schedule)
    if skeleton.num_joints > 100:
        max_batch_size = get_max_batch_size(apply_overrides(recipe, config.overrides), skeleton, config)
        adapt("to keep activations near 2 GB", batch_size=min(recipe.batch_size, max_batch_size))
    requested = apply_overrides(recipe, config.overrides)
    if requested.full_offset_epochs and clips is not None:
        num_clips = max(1, round(len(clips) * config.label_fraction))
        epochs = requested.get_num_steps(num_clips) * min(1, requested.batch_size / num_clips)
        factor = min(1, max(0, (epochs / requested.full_offset_epochs - 0.4) / 0.6))
        factor *= min(1, 25 / skeleton.num_joints) ** 2  # more joints lie closer together: offsets would hide fingers
        joint_offset = round(factor * recipe.view.joint_offset, 3)
        adapt(f"for {epochs:.0f} epochs and {skeleton.num_joints} joints", joint_offset=joint_offset)
    return recipe


def make_resolved_config(
    config: TrainConfig,
    recipe: Recipe,
    skeleton: SkeletonSpec,
    pretrained: TrainedModel | None,
    old_config: ResolvedConfig | None = None,
) -> ResolvedConfig:
    """Apply the overrides to an adapted recipe. `old_config` is that of a run which an earlier release began."""
    recipe = apply_overrides(recipe, config.overrides)
    view = recipe.view
    if "shared_center" in config.overrides and view.num_persons != 2:
        raise UsageError("shared_center has no effect unless the input holds two persons")
    if (view.mirror and not view.flip_indices) or ((view.bones or view.stream.startswith("bone")) and not view.parents):
        raise UsageError("bones and mirroring need the joint layout: name it with --layout")
    resolved = ResolvedConfig(
        config.method, config.loss, config.recipe, recipe, config.data.dataset, config.data.split, skeleton,
        label_fraction=float(config.label_fraction), seed=int(config.seed), split_config=config.data.split_config,
        precision=get_default_precision(resolve_device(config.runtime.device)),
        disable_fast_paths=config.runtime.disable_fast_paths,
    )  # fmt: skip
    if pretrained:
        init_from = f"{'probe' if config.probe else 'finetune'} {pretrained.hash_weights()}"
        resolved = replace(resolved, heads=pretrained.config.heads, width=pretrained.config.width, init_from=init_from)
    if old_config:
        split_config = replace(resolved.split_config, version=old_config.split_config.version)
        resolved = replace(resolved, precision=old_config.precision, split_config=split_config)
    return replace(
        resolved,
        heads=int(config.heads or resolved.heads),
        width=int(config.width or resolved.width),
        precision=config.runtime.precision or resolved.precision,
    )


def get_max_batch_size(recipe: Recipe, skeleton: SkeletonSpec, config: TrainConfig) -> int:
    shape = recipe.view.get_shape(skeleton.num_joints, skeleton.num_coords)
    # The SGNs keep some tensors of T J J and some of T J 128; the others keep copies of their input.
    bytes_per_clip = shape[0] * shape[1] * (20 * shape[1] + 12_000) if len(shape) == 3 else 40 * math.prod(shape)
    if config.method == "resnet50":
        bytes_per_clip += 2**20 * skeleton.num_joints // 4
    num_views = 1 if config.loss == "ce" else 2  # an upper bound for a new loss
    return max(2, 2 * 10**9 // (bytes_per_clip * num_views))


def is_flip_label_preserving(clips: data.Clips, flip_indices: tuple[int, ...]) -> bool:
    """A mirrored "wave" is a wave, but a mirrored "left punch" is a "right punch".

    Two classes that differ by side show in their mean clips: mirroring brings one to less than half
    its distance from the other. A mirror image that resembles no other class does no harm.
    """
    # Up to 32 clips of each class, evenly spaced, at 8 fixed times. Nothing is random.
    class_indices = [(clips.labels == label).nonzero()[:, 0] for label in clips.labels.unique()]
    index = torch.cat([members[:: math.ceil(len(members) / 32)] for members in class_indices])
    x = data.scoring_views(clips, index, data.View(8, num_persons=2, views=1))[:, 0]  # (B, T, M, J, C)
    mirrored = x[..., flip_indices, :]
    mirrored[..., 0] *= -1
    averaging_matrix = F.normalize(F.one_hot(clips.labels[index]).T.float(), p=1)  # (K, B)

    def get_class_means(x: Tensor) -> list[Tensor]:
        """Three ways to tell left from right, (K, features) each. Persons are summed: their order is arbitrary."""
        mean_pose = x.mean(dim=1, keepdim=True)
        features = [
            (x - mean_pose).sum(dim=2),  # which way the joints move: "swipe left"
            (x - mean_pose).norm(dim=-1).sum(dim=(1, 2)),  # which joints move, from any viewpoint: "left punch"
            (mean_pose - mean_pose.mean(dim=3, keepdim=True)).sum(dim=2),  # the posture: "left arm up"
        ]
        return [averaging_matrix @ F.normalize(feature.flatten(1)) for feature in features]

    for means, mirrored_means in zip(get_class_means(x), get_class_means(mirrored), strict=True):
        is_confused = torch.cdist(mirrored_means, means) < 0.5 * torch.cdist(means, means)  # (K, K)
        if is_confused.fill_diagonal_(False).any():
            return False
    return True


def get_default_precision(device: torch.device) -> str:
    """Emulated bfloat16 is slower than float32. On a GPU it has not been tried, so there it must be requested."""
    return "bf16" if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
