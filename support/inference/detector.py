"""Detect the actions in a recording, as its frames arrive. A file and a live stream take this same path.

    frames -> select the persons -> forward fill -> every few frames, decoding.py -> segments

Steps fall on fixed frame indices. So the result does not depend on how many frames arrive at a time, and memory does
not grow with the recording. A file's persons are selected when it is read. A stream's are selected by the same rule,
from its latest frames.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .. import data
from ..config import SkeletonSpec
from ..console import ProgressBar
from ..datasets import recording_dataset
from ..datasets.manifest import normalize_name
from ..datasets.recording_dataset import Recording, Segment, to_frame_index
from ..datasets.skeleton import get_read_options, reorder_clip
from ..formats import streaming, tracking
from ..formats.column_spec import HAND_JOINTS
from ..formats.preprocessing import Clip, get_frame_step
from . import proposals
from .decoding import SegmentDecoder
from .model import TrainedModel
from .windows import append_frames, fill_missing_joints

MIN_HISTORY_FRAMES = 300  # a stream ranks its persons over at least this many frames


class PersonSelector:
    """Tracks the persons of a stream, and selects among them as for a file that holds its latest frames."""

    def __init__(self, num_persons: int, history_size: int, is_benchmark: bool) -> None:
        self.num_persons, self.is_benchmark = num_persons, is_benchmark
        self.tracker = tracking.Tracker()
        self.history: deque[tuple[np.ndarray, ...]] = deque(maxlen=history_size)  # poses, IDs and tracks of each frame
        self.id_numbers: dict[str, int] = {}
        self.frame_count = self.multi_person_until = 0
        self.last_id: int | None = None

    def add_frame(self, poses: np.ndarray, person_ids: Sequence[str]) -> np.ndarray:
        """Record a frame's poses (M, J, C). Returns those that show a person."""
        if len(self.id_numbers) > 10_000:  # bounds the memory; the tracker recovers from a changed ID
            self.id_numbers.clear()
        numbers = [self.id_numbers.setdefault(key, len(self.id_numbers)) for key in person_ids]
        is_present = ~np.isnan(poses).all(axis=(1, 2))
        poses, ids = poses[is_present], np.array(numbers or [0] * len(poses))[is_present]
        times = np.full(len(poses), self.frame_count)
        if self.is_benchmark or not len(poses):
            tracks = ids
        else:
            tracks = self.tracker.assign_tracks(poses, times, ids if person_ids else None)
        self.history.append((poses[tracks >= 0], ids[tracks >= 0], tracks[tracks >= 0]))
        self.frame_count += 1
        for person_id in ids.tolist():
            if len(ids) > 1 or self.last_id not in (None, person_id):
                self.multi_person_until = self.frame_count + (self.history.maxlen or 0)
            self.last_id = person_id
        return poses

    def has_several_persons(self) -> bool:
        return self.frame_count < self.multi_person_until

    def select_frames(self) -> np.ndarray:
        """The latest frames (n, M, J, C) of the selected persons, with NaN where one is absent."""
        poses, ids, tracks = (np.concatenate(arrays) for arrays in zip(*self.history, strict=True))
        times = np.repeat(np.arange(len(self.history)), [len(frame_poses) for frame_poses, _, _ in self.history])
        known_ids = ids if self.id_numbers else None
        persons, main_index = tracking.select_persons(poses, times, known_ids, self.is_benchmark, tracks)
        x = np.full((len(self.history), self.num_persons, *poses.shape[1:]), np.nan, np.float32)
        for index, rows in enumerate([persons[main_index]] if self.num_persons == 1 else persons):
            x[times[rows], index] = poses[rows]
        return x


class OnlineDetector:
    """push() each frame, and get the actions that have ended. Each comes within about `delay` frames of its end."""

    def __init__(self, models: Sequence[TrainedModel], skeleton: SkeletonSpec) -> None:
        self.skeleton, self.classes, self.decoder = skeleton, models[0].classes, SegmentDecoder(models)
        self.delay, self.state = self.decoder.stride, self.decoder.make_state()
        shape = skeleton.num_persons, skeleton.num_joints, skeleton.num_coords
        self.frame_buffer = torch.zeros(self.decoder.buffer_size, *shape)  # the latest frames, up to the last step
        self.last_positions = torch.full(shape, torch.nan)  # where each joint was last seen, by then
        self.pending = np.zeros((0, *shape), np.float32)  # the frames since
        self.frame_count = 0
        self.read_options = get_read_options(skeleton)
        history_size = max(MIN_HISTORY_FRAMES, 2 * self.decoder.buffer_size)
        self.selector = PersonSelector(skeleton.num_persons, history_size, self.read_options.is_benchmark)
        self.seen_streaks = np.zeros(skeleton.num_joints, int)  # consecutive frames with each joint, until 3 is reached

    @property
    def current(self) -> Segment | None:
        """The action in progress, from its start until now."""
        action = self.to_segment(self.state.current, self.frame_count - len(self.pending))
        return action and action._replace(end=self.frame_count)

    def to_segment(self, action: torch.Tensor, now: int) -> Segment | None:
        start, end, label, score = action.tolist()
        return Segment(now + int(start), now + int(end), self.classes[int(label)], score) if score else None

    @torch.no_grad()
    def extend(self, x: np.ndarray, is_final: bool = False) -> list[Segment]:
        """Any number of frames (n, M, J, C) of the model's skeleton, with NaN for missing joints."""
        stride, T = self.decoder.stride, self.decoder.buffer_size
        self.frame_count += len(x)
        self.pending = np.concatenate([self.pending, x])
        step_count, now = len(self.pending) // stride, self.frame_count - len(self.pending)
        if not step_count:
            return []
        x, self.pending = np.split(self.pending, [step_count * stride])
        frames, self.last_positions = append_frames(self.frame_buffer, self.last_positions, torch.tensor(x))
        self.frame_buffer, actions = frames[-T:], list[Segment]()
        buffers = frames[stride:].unfold(0, T, stride).movedim(-1, 1)  # (steps, T, M, J, C)
        for batch in buffers.split(max(1, min(16, 2**20 // self.frame_buffer.numel()))):
            for latest in self.decoder.score_windows(batch):
                action, self.state = self.decoder.decode_step(self.state, latest, is_final)
                now += stride
                actions += filter(None, [self.to_segment(action, now)])
        return actions

    def push(self, frame: Any = None, names: list[str] | None = None) -> list[Segment]:
        """One frame as an estimator gives it: (J, C), flat, or (M, J, C); None or [] if no person is in view."""
        return self.push_frame(streaming.make_frame(frame, names, self.read_options))

    def push_frame(self, frame: streaming.Frame) -> list[Segment]:
        poses = reorder_clip(self.skeleton, Clip(frame.poses[None], frame.joint_names))[0]
        poses = self.selector.add_frame(poses, frame.ids)
        x = np.full((1, *self.last_positions.shape), np.nan, np.float32)
        if not self.selector.has_several_persons():
            x[0, : len(poses)] = poses
        elif len(self.pending) + 1 == self.decoder.stride:
            x = self.reselect_persons(len(self.pending) + 1)
        self.forget_spurious_hand(x[0, 0])
        return self.extend(x)

    def reselect_persons(self, pending_count: int) -> np.ndarray:
        """The actor may be identified only after acting. So select again at each step, and rewrite the past."""
        selected = self.selector.select_frames()
        padding = np.full((len(self.frame_buffer), *selected.shape[1:]), np.nan, np.float32)
        past, pending = np.split(np.concatenate([padding, selected]), [len(padding) + len(selected) - pending_count])
        filled, self.last_positions = fill_missing_joints(torch.from_numpy(past), interpolate=False)
        self.frame_buffer, self.pending = filled[-len(padding) :], pending[: len(self.pending)]
        return pending[len(self.pending) :]

    def forget_spurious_hand(self, pose: np.ndarray) -> None:
        """As in a file, a hand that has never lasted three frames is mislabeled, and must not be forward-filled."""
        is_seen, is_tracked = ~np.isnan(pose[:, 0]), self.seen_streaks >= 3
        is_spurious = ~is_seen & ~is_tracked & (self.seen_streaks > 0)
        if is_spurious.sum() >= HAND_JOINTS and is_seen.any():
            self.last_positions.numpy()[0, is_spurious] = self.pending[:, 0, is_spurious] = np.nan
        self.seen_streaks = np.where(is_tracked, 3, is_seen * (self.seen_streaks + 1))

    def close(self) -> list[Segment]:
        """End the recording. Returns the action that was still in progress, if any."""
        if self.selector.has_several_persons():
            self.reselect_persons(len(self.pending))
        end, padding_shape = self.frame_count, (self.decoder.stride - len(self.pending), *self.last_positions.shape)
        actions = self.extend(np.full(padding_shape, np.nan, np.float32), is_final=True)
        return [action._replace(end=min(action.end, end)) for action in actions if action.start < end]


def iter_frame_chunks(skeleton: SkeletonSpec, clip: Clip) -> Iterator[np.ndarray]:
    """A clip with its empty frames restored, 1,024 frames at a time, as OnlineDetector.extend() takes them."""
    x = clip.x if clip.imputed_mask is None else np.where(clip.imputed_mask[..., None], np.nan, clip.x)
    x = x[:, clip.main_person_index, None] if skeleton.num_persons == 1 else x[:, :2]
    x = reorder_clip(skeleton, clip._replace(x=x))
    frame_indices, frame_count = recording_dataset.get_frame_indices(clip), recording_dataset.get_frame_count(clip)
    for start in range(0, frame_count, 1024):
        chunk = np.full((min(1024, frame_count - start), skeleton.num_persons, *x.shape[2:]), np.nan, np.float32)
        rows = slice(*frame_indices.searchsorted([start, start + 1024]))
        is_present = data.get_presence_mask(x[rows])[..., None, None]
        chunk[frame_indices[rows] - start, : x.shape[1]] = np.where(is_present, x[rows], np.nan)
        yield chunk


def to_frame_numbers(action: Segment, first_frame: int, frame_step: int) -> Segment:
    """From frame indices to the source's own frame numbers."""
    return action._replace(start=first_frame + action.start * frame_step, end=first_frame + action.end * frame_step)


def to_frame_indices(clip: Clip, segment: Segment) -> Segment:
    return segment._replace(start=to_frame_index(clip, segment.start), end=to_frame_index(clip, segment.end))


def detect_in_clip(detector: OnlineDetector, clip: Clip, name: object) -> list[Segment]:
    """The actions in a recording that was read whole, as one clip, in its own frame numbers."""
    with data.add_error_context(name):
        actions = [action for x in iter_frame_chunks(detector.skeleton, clip) for action in detector.extend(x)]
    return [to_frame_numbers(action, clip.first_frame, clip.frame_step) for action in actions + detector.close()]


def detect_in_lines(detector: Any, lines: Iterable[str], name: str) -> Iterator[Any]:
    """The actions in a table that is read line by line, in its own frame numbers. The detector may be per person."""
    frames = streaming.iter_frames(lines, recording_dataset.disable_label_splitting(detector.read_options))
    with data.add_error_context(name):
        # No action is decided during the first few frames, so they can be awaited to find the frame step.
        first_frames = list(itertools.islice(frames, 2 * detector.delay))
        numbers = [frame.number for frame in first_frames if frame.number is not None]
        first_frame, frame_step = min(numbers, default=0), max(1, get_frame_step(numbers))
        for frame in itertools.chain(first_frames, frames):
            index = detector.frame_count if frame.number is None else (frame.number - first_frame) // frame_step
            data.check_size(frames=index - detector.frame_count)
            actions = [action for _ in range(index - detector.frame_count) for action in detector.push(None)]
            if index == detector.frame_count:  # otherwise the step has shrunk, and this frame is between two indices
                actions += detector.push_frame(frame)
            yield from (to_frame_numbers(action, first_frame, frame_step) for action in actions)
    yield from (to_frame_numbers(action, first_frame, frame_step) for action in detector.close())


def load_annotations(model: TrainedModel, recordings: Sequence[Recording]) -> Iterator[proposals.AnnotatedRecording]:
    """Training recordings for the proposal head. They share four fifths of its windows, by their size."""
    skeleton, total_size = model.config.skeleton, sum(recording.file.size for recording in recordings)
    labels = {normalize_name(name): label for label, name in enumerate(model.classes)}
    for recording in recordings:
        clip = recording.read(get_read_options(skeleton))
        x = np.concatenate(list(iter_frame_chunks(skeleton, clip)))
        x = fill_missing_joints(torch.from_numpy(x), interpolate=False)[0].numpy()
        in_indices = (to_frame_indices(clip, segment) for segment in recording.segments.values())
        segments = [(segment.start, segment.end, labels[normalize_name(segment.name)]) for segment in in_indices]
        yield proposals.AnnotatedRecording(x, np.array(segments, int), 0.8 * recording.file.size / total_size)


def evaluate_recordings(make_detector: Callable[[], OnlineDetector], recordings: Sequence[Recording]) -> dict[str, Any]:
    """Segment F1 and frame accuracy, with each recording's true and detected segments as frame indices."""
    timelines, progress = [], ProgressBar("detecting", len(recordings))
    for recording in recordings:
        detector = make_detector()
        clip = recording.read(detector.read_options)
        actions = detect_in_clip(detector, clip, recording.file)
        true = [list(to_frame_indices(clip, segment)[:3]) for segment in sorted(recording.segments.values())]
        found = [list(to_frame_indices(clip, action)) for action in actions]
        frame_count = recording_dataset.get_frame_count(clip)
        timelines.append(dict(name=recording.path, frames=frame_count, true=true, found=found))
        progress.update(len(timelines))
    return recording_dataset.compute_segment_metrics(timelines) | dict(timelines=timelines)
