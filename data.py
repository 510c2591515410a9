"""From the papers' benchmarks to augmented batches.

    1. views        how a clip becomes a model's input: sampling, augmentation, batching
    2. clips        variable-length clips in one table, from which a batch is one gather
    3. files        NTU's and NW-UCLA's formats, and body selection
    4. benchmarks   each clip's label, and its subset in a split

    file -> clip (T, M, J, C) -> centered -> table of poses -> sample frames -> augment -> (B, T, J, C)

The papers are about part 1. Other file formats, and the cache that train.py reads through, are in support/.
To copy this file: NW-UCLA needs nothing else; NTU and UI-PRMD need the directory datasets/ beside it.

Axes: N clips in a dataset, B clips in a batch, T frames, M persons, J joints, C coordinates.
A pose is one person in one frame, (J, C). An absent person is exactly zero.
Marks: [paper] stated there, [code] read in the authors' code, [ours] our reading.

    clip = read_clip("S001C001P001R001A001.skeleton")    # (T, M, 25, 3), meters
    train = load("ucla", "xview", ["all_sqe.zip"]).train
    x = make_batch(train, torch.arange(64), View(rotate=(0.3, 0.3, 0.3)))    # (64, 20, 20, 3)
"""

import io
import json
import numbers
import os
import re
import zipfile
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# ---------------------------------------------------------------------------------------------
# 1. Views. There is no loop over clips or frames: sampling gathers rows of the table of poses,
# and one matrix per clip does all the geometry.

STREAMS = ("joint", "bone", "joint_motion", "bone_motion")


def check_range(name: str, value: Any, low: float, high: float, kind: type = float) -> None:
    number_type = numbers.Integral if kind is int else numbers.Real
    if not (isinstance(value, number_type) and low <= float(value) <= high):
        raise ValueError(f"{name}: expected {kind.__name__} in [{low:g}, {high:g}], got {value!r}")


class JointLayout(NamedTuple):
    """How a skeleton's joints connect. Joints count from 0; an empty tuple means unknown."""

    parents: tuple[int, ...] = ()  # each joint's parent; the root is its own parent
    flip_indices: tuple[int, ...] = ()  # each joint's mirror image; a joint on the midline maps to itself


def make_layout(parents: Sequence[int], left: Sequence[int] = (), right: Sequence[int] = ()) -> JointLayout:
    """right[i] mirrors left[i]. A single hand has no pairs: its mirror image is the other hand, joint for joint."""
    opposite = dict(zip([*left, *right], [*right, *left], strict=True))
    return JointLayout(tuple(parents), tuple(opposite.get(joint, joint) for joint in range(len(parents))))


@dataclass(frozen=True)
class View:
    """The transform from a clip to a model's input. The defaults are SGN's sampling, with no augmentation.

    A new augmentation is a field here and its code in make_batch(). train.py's --set accepts every field.
    """

    frames: int = 20
    # 0 gives (B, T, J, C), with two persons interleaved in time (SGN). 1 or 2 gives (B, T, M, J, C) (ConMLP).
    num_persons: int | None = 0  # None is 1 or 2, as the dataset has
    zero_pad: bool = False  # take every frame and then zeros (ConMLP), instead of sampling
    # The papers' augmentations. Like all others, they apply in training only.
    rotate: tuple[float, float, float] = (0.0, 0.0, 0.0)  # the largest angle about x, y and z, in radians
    shear: float = 0.0  # the largest shear factor
    reverse: bool = False  # reverse time with probability 0.5
    # The tuned recipe's augmentations [ours].
    scale: float = 0.0  # multiply each axis by U(1 - scale, 1 + scale)
    warp: float = 0.0  # time warp t -> t^p, with ln p in U(-warp, warp)
    outlier_prob: float = 0.0  # the probability that a joint is displaced in one frame
    mirror: bool = False  # swap left and right in half of the clips
    quadratic_rotation: bool = False  # angle = limit u |u| with u in U(-1, 1), so small angles are likelier
    motion_scale: float = 0.0  # multiply displacements from the mean pose by U(1 - motion_scale, 1 + motion_scale)
    joint_offset: float = 0.0  # add a constant offset of up to this many meters to each joint
    # Inputs other than the joints' positions [ours].
    shared_center: bool = False  # two persons share one center, and their order is shuffled
    concat_persons: bool = False  # (B, T, M J, C), so that an SGN attends from one person to the other
    relative: bool = False  # subtract the body's center in each frame
    motion_sampling: float = 0.0  # from 0, frames evenly spaced in time, to 1, evenly spaced in motion
    trim_idle: bool = False  # with motion_sampling: evenly spaced in time, but from the first motion to the last
    sorted_features: bool = False  # append each coordinate's positions and velocities, sorted over time: 3 C channels
    interpolate: bool = False  # sample between frames, so that a short clip moves smoothly. It needs num_persons
    tubelet: int = 1  # each of the `frames` tokens in time holds this many consecutive samples, as channels
    bones: bool = False  # append the unit vector from each joint's parent
    distances: int = 0  # append each joint's distance to this many reference joints
    deviation: bool = False  # append the standard deviation of each joint's position over the clip
    mirror_views: bool = False  # with `mirror`, half of the scoring views are mirrored too
    views: int = 5  # the number of samplings whose logits are averaged to score a clip
    stream: str = "joint"  # one of STREAMS
    parents: tuple[int, ...] = ()  # for bones: see JointLayout. Default: the dataset's
    flip_indices: tuple[int, ...] = ()  # for mirroring, likewise

    def __post_init__(self) -> None:
        check_range("frames", self.frames, 1, 1000, int)
        check_range("tubelet", self.tubelet, 1, 16, int)
        check_range("distances", self.distances, 0, 128, int)
        if self.interpolate and (self.num_persons == 0 or self.zero_pad):
            raise ValueError("interpolate: the papers' views have no neighboring frames of one person to mix")
        check_range("views", self.views, 1, 20, int)
        check_range("num_persons", self.num_persons or 0, 0, 2, int)
        limits = dict(shear=1e6, scale=0.99, warp=10, outlier_prob=0.99, motion_scale=1, joint_offset=1e6)
        for name, limit in dict(limits, motion_sampling=0.99).items():
            check_range(name, getattr(self, name), 0, limit)
        if not isinstance(self.rotate, Sequence) or len(self.rotate) != 3:
            raise ValueError(f"rotate: expected 3 angles, about x, y and z, got {self.rotate!r}")
        for angle in self.rotate:
            check_range("rotate", angle, 0, 1e6)
        if self.stream not in STREAMS:
            raise ValueError(f"stream: expected one of {', '.join(STREAMS)}, got {self.stream!r}")

    def with_defaults(self, num_persons: int, layout: JointLayout) -> View:
        """Take from a dataset what this view leaves open: the number of persons, and the joint layout."""
        if self.num_persons is not None and not (any(layout) and not self.parents):
            return self
        return replace(
            self,
            num_persons=num_persons if self.num_persons is None else self.num_persons,
            parents=self.parents or layout.parents,
            flip_indices=self.flip_indices or layout.flip_indices,
        )

    def get_shape(self, num_joints: int, num_coords: int) -> tuple[int, ...]:
        """The shape of one clip in a batch."""
        vectors = self.tubelet * (1 + 2 * self.sorted_features + self.bones) + self.deviation
        channels = vectors * num_coords + self.distances
        if self.concat_persons or not self.num_persons:
            return self.frames, (self.num_persons or 1) * num_joints, channels
        return self.frames, self.num_persons, num_joints, channels


# The input and augmentation of train.py's tuned recipe [ours].
TUNED_VIEW = View(
    frames=12, num_persons=None, shared_center=True, concat_persons=True, relative=True, views=3,
    rotate=(0.5, 1.05, 0.3), quadratic_rotation=True, scale=0.3, warp=0.7, outlier_prob=0.1, mirror=True,
    joint_offset=0.07, motion_sampling=0.9, trim_idle=True,
)  # fmt: skip
# For a large dataset: half as many tokens, each with more channels (see make_tokens), and no outliers.
TOKEN_VIEW = replace(
    TUNED_VIEW, frames=6, tubelet=3, motion_sampling=0.8, bones=True, distances=25, deviation=True, outlier_prob=0,
    trim_idle=False, views=2, mirror_views=True,
)  # fmt: skip

# rand(*shape) -> (B, *shape), uniform on [0, 1). All randomness comes from here, so it is drawn per clip.
Rand = Callable[..., Tensor]


def sample_segments(frames: int, rand: Rand) -> Tensor:
    """(B, T) times in [0, 1): one from each of T equal segments of the clip [SGN's code].

    Segments may be fractions of a frame long, so that all of a 39-frame clip is covered,
    and a clip shorter than T repeats frames instead of being padded with zeros [ours].
    """
    offsets = rand(frames)  # (B, T): each time's position within its segment
    return (torch.arange(frames, device=offsets.device) + offsets) / frames


def resample_by_motion(times: Tensor, clips: Clips, index: Tensor, view: View) -> Tensor:
    """Warp times (B, T) so that few fall where the body is still. This aligns two performances of an action [ours]."""
    centers = times.new_full((len(index), 24), 0.5)
    bins = View(24, num_persons=2 if view.trim_idle and view.num_persons == 2 else 1)  # trim only if both are still
    pose_indices, _ = sample_pose_indices(clips, index, bins, lambda _: centers, augment=False)
    poses = F.embedding(pose_indices, clips.poses.flatten(1)).flatten(2)  # (B, 24, M J C): one from each of 24 bins
    speed = (poses[:, 2:] - poses[:, :-2]).norm(dim=-1)
    speed = torch.cat([speed[:, :1], speed, speed[:, -1:]], dim=1) + 1e-6  # (B, 24)
    if view.trim_idle:  # 1 from the first bin with motion to the last, and 0 outside
        is_moving = (speed > 0.5 * speed.mean(dim=1, keepdim=True)).long()
        count = is_moving.cumsum(dim=1)
        speed = ((count > 0) & (count - is_moving < count[:, -1:])).float()
    # The fraction of the samples that each bin gets is a density over time. Invert its cumulative distribution.
    density = view.motion_sampling * speed / speed.sum(dim=1, keepdim=True) + (1 - view.motion_sampling) / 24
    bin_starts = density.cumsum(dim=1) - density
    progress = (times[..., None] - bin_starts[:, None]) / density[:, None]  # (B, T, 24): through each bin
    return progress.clamp(0, 1).mean(dim=-1)


def sample_pose_indices(clips: Clips, index: Tensor, view: View, rand: Rand, augment: bool) -> tuple[Tensor, Any]:
    """Sample frames and apply temporal augmentation. Returns (B, T, M) indices into clips.poses; 0 is padding.

    To interpolate, it returns the T frames before the sampled times, then the T after, and the latter's weights (B, T).
    """
    first_frame, num_frames, first_pose, num_poses = clips.clip_ranges[index, :, None].unbind(dim=1)  # (B, 1) each
    # For SGN, a frame with two persons is two consecutive frames [code], which is how the poses are stored.
    length = num_frames if view.num_persons else num_poses
    T, weights = view.frames * view.tubelet, None
    if view.zero_pad:
        # ConMLP takes frames 0, 1, 2, ... [code]. A clip that is too long is subsampled evenly [ours].
        steps = torch.arange(T, device=index.device) * length.clamp(min=T) // T
    else:
        times = sample_segments(T, rand)
        if augment and view.warp:  # the action may come early or late in its clip: t -> t^p
            exponent = ((2 * rand(1) - 1) * view.warp).exp()
            times = times**exponent
        if view.motion_sampling:
            times = resample_by_motion(times, clips, index, view)
        steps = torch.minimum((times * length).long(), length - 1)  # (B, T): frame indices
        if view.interpolate:
            positions = times * (length - 1)
            steps, weights = positions.long(), positions - positions.floor()
            steps = torch.cat([steps, torch.minimum(steps + 1, length - 1)], dim=1)
    valid = steps < length  # (B, T): the rest is padding
    if augment and view.reverse:
        # ConMLP 3.1: a clip is reversed with probability 0.5. The padding stays at the end [ours].
        steps = torch.where(rand(1) < 0.5, length - 1 - steps, steps)
    if not view.num_persons:
        return ((first_pose + steps) * valid)[..., None], None
    indices = clips.pose_indices[first_frame + steps * valid, : view.num_persons] * valid[..., None]
    if view.shared_center and view.num_persons == 2:
        # The order of two persons is arbitrary, so half of the views swap them. A single person fills both slots.
        indices = torch.where(rand(1)[..., None] < 0.5, indices.flip(2), indices)
        indices = torch.where(indices == 0, indices.flip(2), indices)
    return indices, weights


def sample_rotation_matrix(limits: Sequence[float], rand: Rand, quadratic: bool = False) -> Tensor:
    """(B, 3, 3): Rz Ry Rx, with each angle uniform within its limit [SGN's code]. It simulates another camera."""
    matrices = []
    for axis, limit in enumerate(limits):
        fraction = 2 * rand() - 1  # (B,)
        angle = (fraction * fraction.abs() if quadratic else fraction) * limit
        cos, sin = angle.cos(), angle.sin()
        i, j = (axis + 1) % 3, (axis + 2) % 3  # the plane of rotation
        matrix = torch.eye(3, device=angle.device).repeat(len(angle), 1, 1)
        matrix[:, i, i], matrix[:, i, j] = cos, -sin
        matrix[:, j, i], matrix[:, j, j] = sin, cos
        matrices.append(matrix)
    return matrices[2] @ matrices[1] @ matrices[0]  # one rotation for all frames, so the motion stays smooth


def shear_matrix(limit: float, rand: Rand) -> Tensor:
    """(B, 3, 3), ConMLP 3.1's S: ones on the diagonal, and six factors uniform in [-limit, limit].

    Each coordinate gains a multiple of the other two, so the body leans and its angles change.
    """
    factors = (2 * rand(3, 3) - 1) * limit
    identity = torch.eye(3, device=factors.device)
    return identity + factors * (1 - identity)


@cache  # built once for each device: a copy to the GPU inside a step would stall it
def get_index_tensor(joints: tuple[int, ...], device: torch.device) -> Tensor:
    if not joints:
        raise ValueError("mirroring and bones need the joint layout: set View.flip_indices and View.parents")
    return torch.tensor(joints, device=device)


def apply_spatial_transform(x: Tensor, view: View, rand: Rand) -> Tensor:
    """Rotate, shear, scale and mirror (B, T, M, J, C). The transform is linear, so zeros stay zeros."""
    # An augmentation that is switched off contributes the identity.
    rotation = sample_rotation_matrix(view.rotate, rand, view.quadratic_rotation)
    matrix = rotation @ shear_matrix(view.shear, rand)  # (B, 3, 3)
    matrix = matrix * (1 + view.scale * (2 * rand(1, 3) - 1))  # a taller, a broader or a thinner person
    if view.mirror:  # negate x, and swap the left and right joints, or the result is not a human body
        flip = rand(1) < 0.5  # (B, 1)
        swapped = x[..., get_index_tensor(view.flip_indices, x.device), :]
        x = torch.where(flip[..., None, None, None], swapped, x)
        matrix[:, 0] *= torch.where(flip, -1, 1)
    # A 2D clip is a 3D one with z = 0, seen from the front: the top left corner of the matrix.
    C = x.shape[-1]
    points, matrix = x.flatten(1, 3), matrix[:, :C, :C]  # (B, T M J, C), (B, C, C)
    if points.shape[1] > 10_000 and points.shape[1] % 4 == 0:
        # A product only C wide is slow on a padded NTU clip. Do four joints at once, with a block-diagonal matrix.
        points = points.view(len(x), -1, 4 * C)
        matrix = torch.kron(torch.eye(4, device=x.device), matrix.contiguous())
    return (points @ matrix).view_as(x)


def make_tokens(x: Tensor, view: View, num_coords: int) -> Tensor:
    """Fewer tokens, each with more channels [ours]: (B, T x tubelet, M, J, channels) -> (B, T, M, J, more channels).

    A network's cost is proportional to its tokens, but hardly depends on how many channels enter it.
    """
    positions, T = x[..., :num_coords], view.frames
    if view.bones:  # a direction does not depend on the length of the limb
        bones = positions - positions[..., get_index_tensor(view.parents, x.device), :]
        x = torch.cat([x, F.normalize(bones, dim=-1, eps=1e-3)], dim=-1)
    channels = [*x.unflatten(1, (T, view.tubelet)).unbind(dim=2)]  # each (B, T, M, J, ...)
    if view.distances:  # distances do not depend on the camera
        poses = positions.unflatten(1, (T, view.tubelet)).mean(dim=2).flatten(2, 3)  # (B, T, M J, C): a token's mean
        references = torch.arange(view.distances, device=x.device) * poses.shape[2] // view.distances
        squares = [(axis[..., None] - axis[:, :, None, references]).square() for axis in poses.unbind(dim=-1)]
        channels.append(torch.stack(squares).sum(dim=0).sqrt().unflatten(2, x.shape[2:4]))
    if view.deviation:  # which joints move at all, and along which axis
        variance = (positions - positions.mean(dim=1, keepdim=True)).square().mean(dim=1, keepdim=True)
        channels.append(variance.sqrt().expand(-1, T, -1, -1, -1))
    return torch.cat(channels, dim=-1) if len(channels) > 1 else channels[0]


def make_batch(
    clips: Clips, index: Tensor, view: View, rand: Rand | None = None, augment: bool = True,
    strength: float | Tensor = 1.0,
) -> Tensor:  # fmt: skip
    """The clips at `index` (B,) as a model's input, in float32, on the clips' device.

    A `strength` below 1 draws every random number from a narrower range around 0.5, which is no augmentation.
    Shapes never depend on the data and no value is read back, so a GPU never waits for the host.
    """
    view = view.with_defaults(clips.num_persons, clips.layout)
    rand = rand or (lambda *shape: 0.5 + strength * (torch.rand(len(index), *shape, device=index.device) - 0.5))
    pose_indices, weights = sample_pose_indices(clips, index, view, rand, augment)  # (B, T, M)
    x = clips.poses.index_select(0, pose_indices.flatten()).unflatten(0, pose_indices.shape)  # (B, T, M, J, C)
    if view.interpolate:  # toward the next frame, if the person is in it
        pose_indices, next_indices = pose_indices.chunk(2, dim=1)
        before, after = x.chunk(2, dim=1)
        x = before + (after - before) * (weights[..., None] * (next_indices > 0))[..., None, None]
    if augment and view.motion_scale:  # performers differ in the amplitude of their motion
        factor = 1 + view.motion_scale * (2 * rand(1, 1, 1, 1) - 1)
        x = torch.lerp(x.mean(dim=1, keepdim=True), x, factor)
    if augment and view.joint_offset:  # and in their proportions and stance
        x = x + view.joint_offset * (2 * rand(1, *x.shape[2:]) - 1)
    if augment and (any(view.rotate) or view.shear or view.scale or view.mirror):
        x = apply_spatial_transform(x, view, rand)
    if augment and view.outlier_prob:  # as a tracker does with an occluded joint: up to 25 cm off, for one frame
        # The threshold narrows with the random numbers, so `strength` changes an outlier's size but not their number.
        is_outlier = rand(*x.shape[1:4], 1) - 0.5 < strength * (view.outlier_prob - 0.5)  # (B, T, M, J, 1)
        x = x + is_outlier * 0.25 * (2 * rand(*x.shape[1:]) - 1)
    if not augment and view.mirror and view.mirror_views:
        mirrored = x[..., get_index_tensor(view.flip_indices, x.device), :]
        mirrored = torch.cat([-mirrored[..., :1], mirrored[..., 1:]], dim=-1)
        x = torch.where(rand(1)[..., None, None, None] < 0.5, mirrored, x)

    # The papers stop here. What follows changes what the numbers mean, so it applies in scoring too.
    if view.stream.startswith("bone"):  # a bone points from the parent to the joint
        x = x - x[..., get_index_tensor(view.parents, x.device), :]
    elif view.relative:
        # Walking moves a hand by meters, and waving it by centimeters. Subtract the body's own
        # motion from every joint, and add a fifth of it back so that it can still be seen.
        center = x.mean(dim=(2, 3) if view.shared_center else 3, keepdim=True)  # of each frame
        x = x - center + 0.2 * (center - center.mean(dim=1, keepdim=True))
    if view.stream.endswith("motion"):  # each frame minus the one before
        x = x - torch.cat([x[:, :1], x[:, :-1]], dim=1)
    if view.sorted_features:  # an MLP has other weights for each frame. Sorted values do not depend on timing
        displacement, velocity = x - x.mean(dim=1, keepdim=True), x - x.roll(1, dims=1)
        x = torch.cat([x, displacement.sort(dim=1).values, velocity.sort(dim=1).values], dim=-1)
    adds_offsets = view.outlier_prob or view.motion_scale or view.joint_offset or view.interpolate
    if adds_offsets or view.relative or view.sorted_features or view.stream != "joint":
        x = x * (pose_indices > 0)[..., None, None]  # an absent person is exactly zero again
    x = make_tokens(x, view, clips.poses.shape[2])
    return x.reshape(len(x), *view.get_shape(*clips.poses.shape[1:]))


@cache
def get_offset_table(views: int, frames: int, device: torch.device) -> Tensor:
    """(V, T) constants in [0, 1). numpy guarantees that RandomState's sequence never changes."""
    return torch.tensor(np.random.RandomState(0).random((views, frames)), dtype=torch.float32, device=device)


def scoring_views(clips: Clips, index: Tensor, view: View) -> Tensor:
    """(B, V, ...): the V inputs whose logits are averaged to score each clip. Nothing is random.

    SGN averages 5 random samplings [code]. Our five take the frames 10%, 30%, ... 90% of the way
    through each segment, so a clip gets the same answer every time and in any batch.
    """
    V = 1 if view.zero_pad else view.views  # padding samples nothing, so there is only one view
    offsets = (torch.arange(V, device=index.device) + 0.5) / V
    offsets = offsets[:, None].expand(len(index), V, view.frames * view.tubelet)  # (B, V, T)
    if view.num_persons == 0:
        # Two persons alternate in the table of poses, so at some lengths equal offsets would show only one
        # of them. Such clips get a different offset for each segment, as they do in training.
        _, num_frames, _, num_poses = clips.clip_ranges[index, :, None, None].unbind(dim=1)  # (B, 1, 1) each
        offsets = torch.where(num_poses > num_frames, get_offset_table(*offsets.shape[1:], index.device), offsets)
    offsets = offsets.flatten(0, 1)  # (B V, T): these take the role of the random numbers
    x = make_batch(clips, index.repeat_interleave(V), view, lambda count: offsets[:, :count], augment=False)
    return x.unflatten(0, (len(index), V))


# ---------------------------------------------------------------------------------------------
# 2. Clips. Padded to 300 frames of two persons, NTU120 takes 20 GB. Concatenated, it takes 4.


@dataclass(frozen=True)
class Clips(torch.utils.data.Dataset):
    """N clips, with no padding. Two tables hold all of them, and each clip has a range of rows in both.

    Person A alone for two frames, and then with B:    poses  0 A A A B    pose_indices  (1, 0) (2, 0) (3, 4)
    """

    poses: Tensor  # (1 + all poses, J, C), frame by frame and person by person. Row 0 is zeros: an absent person
    pose_indices: Tensor  # (all frames, 2): the row of `poses` for each frame's two persons, or 0
    clip_ranges: Tensor  # (N, 4): first frame, number of frames, first pose, number of poses
    labels: Tensor  # (N,)
    view: View = View()  # what a DataLoader gets. train.py does not use it: it calls make_batch()
    num_persons: int = 1  # 2 if any frame has two
    layout: JointLayout = JointLayout()

    def __len__(self) -> int:
        return len(self.clip_ranges)

    def __getitem__(self, i: int) -> tuple[Tensor, Tensor]:
        """One clip, freshly sampled and augmented, and its label."""
        index = torch.tensor([i], device=self.labels.device)
        return make_batch(self, index, self.view)[0], self.labels[i]

    def viewed(self, view: View) -> Clips:
        return replace(self, view=view)

    def select(self, index: Tensor) -> Clips:
        """The clips at an index or a mask. The tables are shared, not copied."""
        return replace(self, clip_ranges=self.clip_ranges[index], labels=self.labels[index])

    def to(self, device: torch.device | str) -> Clips:
        names = "poses", "pose_indices", "clip_ranges", "labels"
        return replace(self, **{name: getattr(self, name).to(device) for name in names})


def get_presence_mask(x: np.ndarray) -> np.ndarray:
    """(T, M, J, C) -> (T, M): which person is present in which frame."""
    return np.asarray(x.any(axis=(2, 3)))


def center_poses(poses: np.ndarray, first_pose: np.ndarray) -> np.ndarray:
    """The camera's position is not part of the action: the mid-spine of `first_pose` becomes the origin [code]."""
    return poses - first_pose[1]


def write_poses(
    clips: Iterable[np.ndarray], output: IO[bytes], center_fn: Callable = center_poses
) -> tuple[np.ndarray, np.ndarray]:
    """Center each clip (T, M, J, C), and write its poses. One clip at a time, so `output` may be a huge file.

    Returns the presence mask (all frames, 2), and each clip's number of frames (N,).
    """
    presence, lengths = bytearray(), list[int]()
    for x in clips:
        is_present = get_presence_mask(x)  # (T, M)
        first_pose = x[is_present[:, 0].argmax(), 0]  # (J, C): the first person, when first seen
        if not lengths:
            output.write(bytes(4 * first_pose.size))  # row 0
        poses = center_fn(x[is_present], first_pose)  # (n, J, C): an absent person is not stored
        output.write(poses.astype(np.float32, copy=False).tobytes())
        two_slots = np.zeros((len(x), 2), bool)  # both papers take at most two persons
        two_slots[:, : x.shape[1]] = is_present
        presence += two_slots.tobytes()
        lengths.append(len(x))
    return np.frombuffer(presence, bool).reshape(-1, 2), np.array(lengths, np.int64)


def index_poses(poses: np.ndarray, presence: np.ndarray, lengths: np.ndarray) -> Clips:
    """Clips, all with label 0, from what write_poses() wrote (as an array of poses) and what it returned."""
    is_present, num_frames = torch.from_numpy(presence).flatten(), torch.from_numpy(lengths)
    # Poses are stored in the order of the presence mask, so its cumulative sum is each one's row.
    rows = is_present.cumsum(0, dtype=torch.int32)  # (2 all frames,)
    frame_ends = num_frames.cumsum(0)  # (N,)
    last_pose = rows[2 * frame_ends - 1].long()  # (N,)
    num_poses = last_pose.diff(prepend=last_pose.new_zeros(1))  # (N,)
    clip_ranges = torch.stack([frame_ends - num_frames, num_frames, last_pose - num_poses + 1, num_poses], dim=1)
    pose_indices = rows.mul_(is_present).view(-1, 2)
    labels, num_persons = torch.zeros_like(num_frames), 2 if presence[:, 1].any() else 1
    return Clips(torch.from_numpy(poses), pose_indices, clip_ranges, labels, num_persons=num_persons)


def make_clips(
    clips: Iterable[np.ndarray], num_joints: int, num_coords: int, center_fn: Callable = center_poses
) -> Clips:
    """Arrays (T, M, J, C), with M = 1 or 2 -> Clips, in memory."""
    buffer = io.BytesIO()
    presence, lengths = write_poses(clips, buffer, center_fn)
    poses = np.frombuffer(buffer.getbuffer(), np.float32).reshape(-1, num_joints, num_coords)
    return index_poses(poses, presence, lengths)


# ---------------------------------------------------------------------------------------------
# 3. Files. Each parser takes a file's bytes to a clip (T, M, J, C).

# Limits on one file. NTU's longest has 300 frames, but a recording may last hours; MediaPipe Holistic has 543 joints.
MAX_BYTES, MAX_FRAMES, MAX_JOINTS = 2 * 2**30, 1_000_000, 600


class DataError(ValueError):
    """Something is wrong with the user's files. The message names the file and the cause."""


class InvalidClipError(DataError):
    """A clip that is truncated or empty. Read alone it is an error; a dataset skips it and reports it."""


class EmptyClipError(InvalidClipError):
    """A file that was parsed, and has no body in any frame."""

    def __init__(self, message: str = "no body in any frame") -> None:
        super().__init__(message)


@contextmanager
def add_error_context(name: object) -> Iterator[None]:
    """A corrupt file can make a parser raise almost anything. Raise it as a DataError that starts with `name`."""
    try:
        yield
    except Exception as error:
        error_type = type(error) if isinstance(error, DataError) else DataError
        raise error_type(f"{name}: {error}") from None


def check_size(frames: int = 0, joints: int = 0) -> None:
    for unit, count, limit in [("frames", frames, MAX_FRAMES), ("joints", joints, MAX_JOINTS)]:
        if count > limit:
            raise DataError(f"{count:,} {unit} is past the limit of {limit:,} for one clip")


class BodyTrack(NamedTuple):
    """What the Kinect tracked under one ID: a person, a part of their trajectory, or a chair."""

    frame_indices: np.ndarray  # (n,): the frames in which it was seen
    poses: np.ndarray  # (n, 25, 3)

    def get_noise_mask(self) -> np.ndarray:
        """(n,): the frames that are too wide for their height, as furniture that was taken for a person is."""
        width, height, _ = np.ptp(self.poses.transpose(2, 0, 1).copy(), axis=2)  # the range of x, and of y
        return width > 0.8 * height

    def get_motion_variance(self) -> float:
        """The variance of its joints' positions: the smaller of that with and without the noisy frames."""
        candidates = [self.poses, self.poses[~self.get_noise_mask()]]
        return min(float(poses.reshape(-1, 3).T.copy().var(axis=1).sum()) for poses in candidates if len(poses))


def choose_bodies(bodies: list[BodyTrack]) -> np.ndarray:
    """From the Kinect's IDs to at most two persons, by the rule behind the published scores [code]."""
    if len(bodies) > 1:
        # 1. Drop bodies seen in 11 frames or fewer. If that is all of them, keep the longest [ours].
        longest = max(bodies, key=lambda body: len(body.poses))
        bodies = [body for body in bodies if len(body.poses) > 11] or [longest]
        # 2. Drop mostly noisy bodies, in order, but never the last one left.
        bodies = [body for body in bodies if body.get_noise_mask().mean() < 0.69754] or bodies[-1:]
    if len(bodies) == 1:
        return bodies[0].poses[:, None]
    # 3. Rank by motion. 4. An ID that changes mid-clip is still one person, so each body joins
    # the first person whose time span it does not overlap (one shared frame is no overlap).
    num_frames = max(body.frame_indices[-1] for body in bodies) + 1
    clip = np.zeros((num_frames, 2, 25, 3), np.float32)
    spans: dict[int, tuple[int, int]] = {}  # person -> their first and last frame so far
    for body in sorted(bodies, key=BodyTrack.get_motion_variance, reverse=True):
        first, last = body.frame_indices[0], body.frame_indices[-1]
        for person in (0, 1):
            start, end = spans.get(person, (first, first))
            if min(end, last) - max(start, first) <= 0:
                clip[body.frame_indices, person] = body.poses  # at the true times, with zeros in between [ours]
                spans[person] = min(start, first), max(end, last)
                break
    return clip[:, : len(spans)]  # 5. The caller drops the frames that are left empty


def parse_skeleton(raw: bytes) -> np.ndarray:
    """NTU's text: a frame count; per frame a body count; per body an ID line, "25", and 25 joint lines."""
    lines = list(filter(bytes.strip, io.BytesIO(raw.removeprefix(b"\xef\xbb\xbf"))))  # no blank line, no BOM
    bodies: dict[bytes, dict[int, int]] = {}  # ID -> {frame: pose}. IDs pass 2^53, so they stay text
    joint_lines: list[bytes] = []
    frame = num_frames = 0
    try:
        num_frames, line_index = int(lines[0]), 1
        check_size(frames=num_frames)
        for frame in range(num_frames):
            num_bodies = int(lines[line_index])
            line_index += 1
            for _ in range(num_bodies):
                # A joint's line has 12 fields, so fewer in the last one mean that the file stops in mid-line.
                if int(lines[line_index + 1]) != 25 or len(lines[line_index + 26].split()) < 12:
                    raise ValueError
                # The order of the bodies changes from frame to frame: only the ID identifies one.
                body_id = lines[line_index].split()[0]
                bodies.setdefault(body_id, {})[frame] = len(joint_lines) // 25
                joint_lines += lines[line_index + 2 : line_index + 27]
                line_index += 27
        if not bodies:
            raise EmptyClipError
        # One call converts the whole clip, and only x, y, z: the other nine fields may hold NaN.
        poses = np.loadtxt(joint_lines, np.float32, usecols=(0, 1, 2), comments=None).reshape(-1, 25, 3)
    except DataError:
        raise
    except IndexError, ValueError:
        position = f"at or before frame {frame + 1} of {num_frames}" if num_frames else "no frame count in line 1"
        raise InvalidClipError(f"truncated or malformed NTU skeleton file: {position}") from None
    return choose_bodies([BodyTrack(np.array(list(rows)), poses[list(rows.values())]) for rows in bodies.values()])


PARSERS: dict[str, Callable[[bytes], np.ndarray]] = {
    ".skeleton": parse_skeleton,
    ".json": lambda raw: np.array(json.loads(raw)["skeletons"], np.float32),  # NW-UCLA's (T, 20, 3)
    ".npy": lambda raw: np.lib.format.read_array(io.BytesIO(raw), allow_pickle=False),  # a pickle could run code
}


def get_suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


@cache  # NTU's table of contents is slow to read. One handle per process: they must not share a file position
def open_zip(path: str, pid: int) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        is_zip = get_suffix(path) == ".zip"
        cause = "not a complete zip file; was the download interrupted?" if is_zip else "not a directory or a zip"
        raise DataError(f"{path}: {cause}") from None


class FileRef(NamedTuple):
    """A file on disk, or a member of a zip: the rest of the code need not know which."""

    path: str
    member: str  # "" for a file on disk
    size: int
    version_tag: int  # changes when the content does

    def __str__(self) -> str:
        return f"{self.path}:{self.member}" if self.member else self.path

    @staticmethod
    def from_path(path: str | Path) -> FileRef:
        stat = os.stat(path)
        return FileRef(str(path), "", stat.st_size, stat.st_mtime_ns + stat.st_ctime_ns)

    def check_size(self) -> None:
        if self.size > MAX_BYTES:
            raise DataError(f"{self}: {self.size:,} bytes is past the limit of {MAX_BYTES // 2**30} GiB for one clip")

    def read(self) -> bytes:
        with open_zip(self.path, os.getpid()).open(self.member) if self.member else open(self.path, "rb") as f:
            return f.read(self.size)  # no more than was declared, whatever a zip holds


def list_files(root: Path, zips: bool) -> Iterator[tuple[list[str], FileRef]]:
    """Each file in a directory or a zip, with its path below `root`. `zips` also looks into a directory's zips."""

    def is_visible(name: str) -> bool:
        return not name.startswith((".", "~$")) and name not in ("__MACOSX", "Thumbs.db", "desktop.ini", "")

    open_zip.cache_clear()  # the files may have changed since the last call
    if root.is_file():
        for info in open_zip(str(root), os.getpid()).infolist():
            name = info.filename
            with suppress(UnicodeError):  # macOS writes names in UTF-8 without the flag, and they arrive as cp437
                name = name.encode("cp437").decode()
            parts = [part for part in name.replace("\\", "/").split("/") if part != "."]
            if all(map(is_visible, parts)):
                yield parts, FileRef(str(root), info.filename, info.file_size, info.CRC)
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        resolved = Path(directory).resolve()  # a link to an ancestor would be a cycle
        acyclic = (name for name in subdirectories if not resolved.is_relative_to(Path(directory, name).resolve()))
        subdirectories[:] = sorted(filter(is_visible, acyclic))
        parts = list(Path(directory).relative_to(root).parts)
        for name in sorted(filter(is_visible, names)):
            if zips and get_suffix(name) == ".zip":
                yield from list_files(Path(directory, name), zips)
            else:
                yield [*parts, name], FileRef.from_path(os.path.join(directory, name))


def read_clip(path: str | Path | FileRef) -> np.ndarray:
    """A benchmark's file, or a clean .npy -> float32 (T, M, J, C): bodies selected, not centered. M is 1 or 2."""
    file = path if isinstance(path, FileRef) else FileRef.from_path(path)
    file.check_size()
    with add_error_context(file):
        hint = "train.read_clip() reads other layouts, and interpolates missing joints"
        suffix = get_suffix(str(file))
        if suffix not in PARSERS:
            raise DataError(f"expected one of {', '.join(PARSERS)}; {hint}")
        x = PARSERS[suffix](file.read()).astype(np.float32, order="C")
        if x.ndim == 3:  # (T, J, C) is one person
            x = x[:, None]
        if x.ndim != 4 or x.shape[1] > 2 or x.shape[3] not in (2, 3):
            raise DataError(f"expected shape (T, J, C) or (T, M, J, C), with M = 1 or 2, found {x.shape}; {hint}")
        if not x.any():
            raise EmptyClipError
        if not np.isfinite(x).all():
            raise InvalidClipError(f"a coordinate is NaN or infinite; {hint}")
        return x[get_presence_mask(x).any(axis=1)]  # frames with no body are dropped [code]


# ---------------------------------------------------------------------------------------------
# 4. Benchmarks. A clip's file name holds all its metadata, so a row of BENCHMARKS describes a dataset.

DATASETS = Path(globals().get("__file__", "data.py")).parent / "datasets"  # a notebook cell has no __file__


def get_resource_path(name: str) -> Path:
    if not (DATASETS / name).exists():
        raise DataError(f"{DATASETS / name} does not exist: copy nanoskel's directory datasets/ along with data.py")
    return DATASETS / name


@cache
def read_ntu_list(name: str) -> dict[str, None]:
    """NTU's "classes", or the 535 clips with "missing" skeletons that its authors ask everyone to leave out."""
    return dict.fromkeys(get_resource_path(f"ntu_{name}.txt").read_text().splitlines())


class SplitProtocol(NamedTuple):
    """A clip trains if this `field` of its name is in `train`. Otherwise it tests, if the field is in `test`."""

    field: str
    train: Container[int]
    official_counts: tuple[int, int] | None = None  # the published numbers of training and test clips
    test: Container[int] = range(1000)


class Benchmark(NamedTuple):
    pattern: str  # of a clip's file name. Its named groups are numbers: the action, the subject, and any others
    actions: Sequence[int]  # the action's number, for each label
    names: Callable[[], list[str]]  # the class's name, for each label
    shape: tuple[int, int, int, int]  # (T, M, J, C) of its largest clip
    splits: dict[str, SplitProtocol]  # the first is the default
    download: str = ""
    layout: JointLayout = JointLayout()

    @property
    def num_classes(self) -> int:
        return len(self.actions)


ODD, EVEN = range(1, 1000, 2), range(0, 1000, 2)
UIPRMD_CLASSES = [
    "deep squat", "hurdle step", "inline lunge", "side lunge", "sit to stand", "standing active straight leg raise",
    "standing shoulder abduction", "standing shoulder extension", "standing shoulder internal-external rotation",
    "standing shoulder scaption",
]  # fmt: skip
UCLA_CLASSES = [
    "pick up with one hand", "pick up with two hands", "drop trash", "walk around", "sit down", "stand up",
    "donning", "doffing", "throw", "carry",
]  # fmt: skip
NTU_NAME = r"S(?P<setup>{})C(?P<camera>\d+)P(?P<subject>\d+)R\d+A(?P<action>\d+)\.skeleton"
NTU_TRAIN_SUBJECTS = {
    1, 2, 4, 5, 8, 9, *range(13, 20), 25, 27, 28, 31, 34, 35, 38, 45, 46, 47, 49, 50, *range(52, 60),
    70, 74, 78, *range(80, 87), 89, *range(91, 96), 97, 98, 100, 103,
}  # fmt: skip
NTU_URL = "https://github.com/shahroudy/NTURGB-D"
NTU_LAYOUT = make_layout(
    (1, 20, 20, 2, 20, 4, 5, 6, 20, 8, 9, 10, 0, 12, 13, 14, 0, 16, 17, 18, 20, 22, 7, 24, 11),
    left=(4, 5, 6, 7, 12, 13, 14, 15, 21, 22), right=(8, 9, 10, 11, 16, 17, 18, 19, 23, 24),
)  # fmt: skip

# The papers' protocols test on what training never showed: other subjects (xsub), another camera (xview),
# or other rooms and distances (xset).
BENCHMARKS = {
    # Vakanski et al., Data 3(1):2, 2018. Built in, and easy: it shows that the code works.
    "uiprmd": Benchmark(
        r"m(?P<action>\d+)_s(?P<subject>\d+)_e\d+", range(1, 11), lambda: UIPRMD_CLASSES, (80, 1, 22, 3),
        {"xsub": SplitProtocol("subject", ODD, (500, 500))},
        layout=make_layout((0, 0, 1, 2, 3, 4, 2, 6, 7, 8, 2, 10, 11, 12, 0, 14, 15, 16, 0, 18, 19, 20),
                           left=(6, 7, 8, 9, 14, 15, 16, 17), right=(10, 11, 12, 13, 18, 19, 20, 21)),
    ),
    # Wang et al., CVPR 2014. Only xview is the benchmark. The other splits are ours: for testing on
    # unseen subjects, and for choosing hyperparameters without view 3.
    "ucla": Benchmark(
        r"a(?P<action>\d\d)_s(?P<subject>\d\d)_e\d\d_v0(?P<view>[123])\.json", [1, 2, 3, 4, 5, 6, 8, 9, 11, 12],
        lambda: UCLA_CLASSES, (201, 1, 20, 3),
        {"xview": SplitProtocol("view", [1, 2], (1020, 464)), "xsub": SplitProtocol("subject", ODD),
         "view1to2": SplitProtocol("view", [1], test=[2]), "view2to1": SplitProtocol("view", [2], test=[1])},
        "all_sqe.zip from https://www.dropbox.com/s/10pcm4pksjy6mkq/all_sqe.zip",
        make_layout((1, 2, 2, 2, 2, 4, 5, 6, 2, 8, 9, 10, 0, 12, 13, 14, 0, 16, 17, 18),
                    left=(4, 5, 6, 7, 12, 13, 14, 15), right=(8, 9, 10, 11, 16, 17, 18, 19)),
    ),
    # Shahroudy et al., CVPR 2016: camera setups 1 to 17.
    "ntu60": Benchmark(
        NTU_NAME.format(r"00\d|01[0-7]"), range(1, 61), lambda: list(read_ntu_list("classes"))[:60], (300, 2, 25, 3),
        {"xsub": SplitProtocol("subject", NTU_TRAIN_SUBJECTS, (40091, 16487)),
         "xview": SplitProtocol("camera", [2, 3], (37646, 18932))},
        f"nturgbd_skeletons_s001_to_s017.zip from {NTU_URL}", NTU_LAYOUT,
    ),
    # Liu et al., TPAMI 2020: those, and 15 more setups with 60 more actions.
    "ntu120": Benchmark(
        NTU_NAME.format(r"\d+"), range(1, 121), lambda: list(read_ntu_list("classes")), (300, 2, 25, 3),
        {"xsub": SplitProtocol("subject", NTU_TRAIN_SUBJECTS, (63026, 50919)),
         "xset": SplitProtocol("setup", EVEN, (54468, 59477))},
        f"nturgbd_skeletons_s001_to_s017.zip and nturgbd_skeletons_s018_to_s032.zip from {NTU_URL}", NTU_LAYOUT,
    ),
}  # fmt: skip


class ClipMetadata(NamedTuple):
    """What a benchmark clip's name says. Validation holds out whole subjects, so it needs the subject."""

    label: int
    subset: str  # "train", "test" or "unused"
    subject: int


def parse_clip_name(dataset: str, split: str | None, name: str) -> ClipMetadata | None:
    """None if the file is not one of this benchmark's clips."""
    benchmark = BENCHMARKS[dataset]
    match = re.fullmatch(benchmark.pattern, name, re.IGNORECASE)
    if not match or int(match["action"]) not in benchmark.actions:
        return None
    if dataset.startswith("ntu") and name.partition(".")[0].upper() in read_ntu_list("missing"):
        return None
    protocol = benchmark.splits[split or next(iter(benchmark.splits))]
    value = int(match[protocol.field])
    subset = "train" if value in protocol.train else "test" if value in protocol.test else "unused"
    return ClipMetadata(benchmark.actions.index(int(match["action"])), subset, int(match["subject"]))


def read_uiprmd() -> dict[str, np.ndarray]:
    """The built-in clips, by name. They are stored concatenated, in millimeters."""
    with np.load(get_resource_path("uiprmd.npz")) as f:
        frames = f["xyz_mm"].transpose(2, 0, 1)[:, None].astype(np.float32, order="C") / 1000  # (all frames, 1, J, C)
        clips = np.split(frames, f["length"].cumsum()[:-1])
        rows = zip(f["label"], f["subject"], f["episode"], clips, strict=True)
        return {f"m{label + 1:02}_s{subject:02}_e{episode:02}": x for label, subject, episode, x in rows}


def find_benchmark_clips(
    dataset: str, split: str | None, paths: Sequence[str | Path]
) -> dict[str, tuple[FileRef | np.ndarray, ClipMetadata]]:
    """A benchmark's clips under `paths`, by name: one that is there both zipped and unpacked counts once.

    train.py finds, reads and stores clips with the same functions as load(), but into a cache on disk.
    """
    roots = [Path(path).expanduser().resolve() for path in paths]
    files = ((parts[-1].lower(), file) for root in roots for parts, file in list_files(root, zips=True))
    sources = read_uiprmd() if dataset == "uiprmd" else dict(sorted(files))
    found: dict[str, tuple[FileRef | np.ndarray, ClipMetadata]] = {}
    for name, source in sources.items():
        metadata = parse_clip_name(dataset, split, name)
        if metadata is not None:
            found[name] = source, metadata
    if not found:
        hint = f"Download {BENCHMARKS[dataset].download}, and put it there, zipped or not; or pass --data PATH."
        raise DataError(f"no {dataset} clips in {' or '.join(map(str, roots))}.\n{hint}")
    return found


class DatasetSplits(NamedTuple):
    train: Clips
    test: Clips
    classes: list[str]


def load(
    dataset: str = "uiprmd", split: str | None = None, paths: Sequence[str | Path] = ("downloads",)
) -> DatasetSplits:
    """Read a benchmark into memory, centered and split. The default split is its first."""
    benchmark, metadata = BENCHMARKS[dataset], []
    sources = find_benchmark_clips(dataset, split, [paths] if isinstance(paths, str | Path) else paths)

    def iter_valid_clips() -> Iterator[np.ndarray]:
        for source, clip_metadata in sources.values():
            try:
                yield read_clip(source) if isinstance(source, FileRef) else source
                metadata.append(clip_metadata)
            except InvalidClipError as error:
                print(f"skipped {error}")

    clips = make_clips(iter_valid_clips(), *benchmark.shape[2:])
    clips = replace(clips, labels=torch.tensor([clip.label for clip in metadata]), layout=benchmark.layout)
    train = clips.select(torch.tensor([clip.subset == "train" for clip in metadata]))
    test = clips.select(torch.tensor([clip.subset == "test" for clip in metadata]))
    return DatasetSplits(train, test, benchmark.names())


if __name__ == "__main__":
    # Three synthetic clips of different lengths, each (T, M, J, C).
    demo = make_clips([np.random.default_rng(T).normal(size=(T, 1, 25, 3)) for T in (7, 40, 103)], 25, 3)
    print(f"{len(demo)} clips in a table of {tuple(demo.poses.shape)}")
    views = dict(SGN=View(rotate=(0.3, 0.3, 0.3)), ConMLP=View(300, 2, zero_pad=True, shear=1, reverse=True))
    for name, view in views.items():
        print(f"a batch for {name}: {tuple(make_batch(demo, torch.arange(3), view).shape)}")
