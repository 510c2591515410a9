"""support/inference/detector.py: actions in untrimmed recordings and in live streams."""

import contextlib
import functools
import io
import itertools
import json
import re
import shutil
import subprocess
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from format_utils import make_hands
from numpy.testing import assert_array_equal
from utils import (
    ROOT,
    format_csv,
    format_rows,
    iter_exercises,
    make_noise,
    project_to_pixels,
    run_cli,
    run_node,
    start_cli_process,
    write_file,
)

import data
import train
from extras import export
from support import UsageError
from support.config import SkeletonSpec
from support.datasets import recording_dataset
from support.datasets.recording_dataset import Segment
from support.inference.detector import OnlineDetector

TRAINING_FLAGS = "--dataset custom --steps 150 --batch-size 16 --set frames=8 --set views=1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("detector")
    for subset, class_name, name, x in iter_exercises():
        if subset == "train" or name.endswith("s02_e01"):
            write_file(root / "clips" / subset / class_name / f"{name}.csv", format_csv(project_to_pixels(x)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NANOSKEL_CACHE", str(root / "cache"))
        run_cli(f"{TRAINING_FLAGS} --data", root / "clips", "--out", root / "run")
    return root / "run"


@functools.cache
def load_exercises(episode):
    return list(iter_exercises(episodes=episode))


def make_recording(subject, episode=4):
    """Real exercises that no model here trains on, each followed by a pause. Returns (T, 11, 2) and its segments."""
    parts, true, rng = [], [], np.random.default_rng(subject)
    for _, label, name, x in load_exercises(episode):
        if name.endswith(f"s{subject:02}_e{episode:02}"):
            x, start = project_to_pixels(x), sum(map(len, parts))
            x += parts[-1][-1].mean(axis=0) - x[0].mean(axis=0) if parts else 0
            parts += [x, x[-1] + rng.normal(0, 0.5, (60, 11, 2))]
            true.append(Segment(start, start + len(x), label))
    return np.concatenate(parts).round(1).astype(np.float32), true


def test_segments_flag_prints_each_action(model, capsys):
    timelines = []
    for subject in (2, 4, 6, 8):
        x, true = make_recording(subject)
        capsys.readouterr()
        run_cli("--segments --checkpoint", model, "--predict", write_file("r.csv", format_csv(x)))
        lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
        assert all(file == "r.csv" and 0.5 < float(p) <= 1 for file, _, _, _, p in lines)
        timelines.append(dict(frames=len(x), true=true, found=[(int(a), int(b), name) for _, a, b, name, _ in lines]))
    assert recording_dataset.compute_segment_metrics(timelines)["f1_50"] >= 80


def test_recording_without_actions_gives_no_segments(model):
    x, _ = make_recording(2)
    for background in (
        np.tile(x[-60:], (5, 1, 1)),
        make_noise(300, 11, 2) * 100 + 500,
        np.full((300, 11, 2), np.nan),
        x[:2],
    ):
        assert train.load_model(model).segments(write_file("r.npy", background)) == []


def test_empty_frames_count_toward_frame_numbers(model):
    (x, _), predictor = make_recording(2), train.load_model(model)
    lead = 20 * predictor.stream().delay  # the steps fall as before
    first, later = (predictor.segments(np.concatenate([np.full((n, 11, 2), np.nan), x])) for n in (lead, 2 * lead))
    assert len(first) >= 2 and [(s.start + lead, s.end + lead, s.name) for s in first] == [s[:3] for s in later]


@pytest.mark.parametrize("seed", range(2))
def test_stream_and_file_give_the_same_actions(model, monkeypatch, capsys, seed):
    predictor, rng = train.load_model(model), np.random.default_rng(seed)
    x = np.concatenate([make_recording(subject)[0] for subject in (2, 4, 6, 8)])  # over 1,024 frames
    x[rng.random(x.shape[:2]) < 0.05] = x[rng.random(len(x)) < 0.03] = x[:40, 3] = x[500:560] = np.nan
    expected, stream, found = predictor.segments(write_file("r.csv", format_csv(x))), predictor.stream(), []
    for frame_count, frame in enumerate(x, start=1):
        for segment in stream.push(None if np.isnan(frame).all() else frame.tolist()):
            assert 0 <= frame_count - segment.end <= 3 * stream.delay
            found.append(segment)
    found += stream.close()
    assert len(found) >= 8 and [s[:3] for s in found] == [s[:3] for s in expected]
    assert [s.probability for s in found] == pytest.approx([s.probability for s in expected], abs=1e-4)
    assert all(a.end <= b.start for a, b in itertools.pairwise(found))

    monkeypatch.setattr("sys.stdin", io.StringIO(format_csv(x).replace("nan", "")))
    run_cli("--segments --predict - --checkpoint", model)
    out, err = capsys.readouterr()
    assert [line.split("\t")[:4] for line in out.splitlines()] == [["-", *map(str, s[:3])] for s in expected]
    assert f"{stream.delay} frames after its end" in err


def push_all(stream, frames):
    return [action[:3] for frame in frames for action in stream.push(frame)] + [action[:3] for action in stream.close()]


def detect_in_standard_input(predictor, text, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(text))
    return [action[:3] for action in predictor.segments("-")]


@pytest.mark.parametrize("other_person", ["bystander", "passer-by"])
def test_stream_selects_the_actor_as_a_file_does(model, monkeypatch, other_person):
    predictor, (x, _) = train.load_model(model), make_recording(2)
    expected = [action[:3] for action in predictor.segments(x)]
    assert len(expected) >= 2
    other = x[0] + [400, 0] + 0.5 * make_noise(*x.shape)
    if other_person == "passer-by":
        other[:20] = other[110:] = np.nan
        other[20:110] += np.linspace([-900, 40], [300, 40], 90)[:, None]
    scene = np.stack([other, x], axis=1)  # the actor is listed second
    assert [action[:3] for action in predictor.segments(write_file("a.npy", scene))] == expected
    assert push_all(predictor.stream(), scene) == expected
    rows = [[t, "ab"[m], *scene[t, m].ravel()] for t in range(len(x)) for m in ((0, 1) if t % 3 else (1, 0))]
    header = format_csv(x).split()[0]
    assert detect_in_standard_input(predictor, format_rows(rows, f"frame,person,{header}"), monkeypatch) == expected
    text = format_rows([row[1:] for row in rows], f"person,{header}")
    assert detect_in_standard_input(predictor, text, monkeypatch) == expected


@pytest.mark.parametrize("first_frame,frame_step", [(100, 1), (30, 3)])
def test_actions_are_reported_in_the_frame_numbers_of_the_source(model, monkeypatch, first_frame, frame_step):
    predictor, (x, _) = train.load_model(model), make_recording(2)
    x[70:75] = np.nan  # these frames get no row
    in_indices = predictor.segments(x)
    expected = [(first_frame + frame_step * s.start, first_frame + frame_step * s.end, s.name) for s in in_indices]
    assert len(expected) >= 2
    rows = [[first_frame + frame_step * t, *pose.ravel()] for t, pose in enumerate(x) if not np.isnan(pose).all()]
    text = format_rows(rows, "frame," + format_csv(x).split()[0])
    assert [action[:3] for action in predictor.segments(write_file("r.csv", text))] == expected
    assert detect_in_standard_input(predictor, text, monkeypatch) == expected


def test_stream_does_not_forward_fill_a_mislabeled_hand(model):
    buffers = []
    for hands in make_hands(9):
        stream = OnlineDetector(train.load_model(model).models, SkeletonSpec(42, 3, num_persons=1))
        stream.decoder.score_windows = lambda buffers: []  # the model has other joints
        for frame in [*hands, *hands[-1:].repeat(stream.delay, axis=0)]:
            stream.push(frame)
        buffers.append(stream.frame_buffer[-1])
    assert_array_equal(*buffers)


def test_action_is_printed_while_the_stream_is_still_open(model):
    process = start_cli_process(
        "--segments --predict - --checkpoint", model, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    process.stdin.write(format_csv(make_recording(2)[0]))
    process.stdin.flush()
    assert process.stdout.readline().split("\t")[3] == "deep squat" and process.poll() is None
    process.communicate(timeout=60)
    assert process.returncode == 0


@pytest.mark.parametrize("num_persons", [1, 2])
def test_stream_memory_does_not_grow(model, num_persons):
    stream, x, sizes = train.load_model(model).stream(), make_recording(2)[0], []
    x = np.stack([x, x[::-1] + 500], axis=1)[:, :num_persons]
    tracemalloc.start()
    for _ in range(4):
        for frame in x:
            stream.push(frame)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[3] - sizes[1] < x.nbytes
    assert stream.frame_buffer.untyped_storage().nbytes() < 2 * stream.frame_buffer.nbytes  # tracemalloc misses tensors
    assert len(stream.pending) < stream.delay


def test_webcam_example_in_the_docs_runs(model, capsys):
    shutil.copytree(model, "runs/mine")
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/recordings.md").read_text())
    exec(code, {"camera": lambda: [None, *make_recording(2)[0]], "landmarks_in": lambda image: image})
    assert "deep squat number 1" in capsys.readouterr().out


def make_repetitions(subject, class_name):
    """Six real repetitions with no pause between them, and then a rest."""
    parts = []
    for episode in range(4, 10):
        for _, label, name, x in load_exercises(episode):
            if label == class_name and name.endswith(f"s{subject:02}_e{episode:02}"):
                x = project_to_pixels(x)
                parts.append(x + (parts[-1][-1].mean(axis=0) - x[0].mean(axis=0) if parts else 0))
    return np.concatenate([*parts, parts[-1][-1] + 0.5 * make_noise(30, 11, 2)]).astype(np.float32)


def test_repetitions_without_a_pause_are_counted(model):
    predictor = train.load_model(model)
    counts = [Counter(s.name for s in predictor.segments(make_repetitions(s, "deep squat"))) for s in (2, 4, 6, 8)]
    assert np.mean([abs(count["deep squat"] - 6) for count in counts]) <= 0.5


def test_current_is_the_action_in_progress(model):
    stream, (x, true) = train.load_model(model).stream(), make_recording(2)
    history = [(stream.push(frame), stream.current) for frame in x]
    for index, (ended, _) in enumerate(history):
        for action in ended:
            assert history[index - 1][1][1:3] == (index, action.name)
    assert sum(len(ended) for ended, _ in history) == 3
    assert all(history[action.end + 45][1] is None for action in true)


def test_javascript_example_in_the_docs_counts_as_python_does(model):
    pytest.importorskip("onnxruntime")
    x = np.concatenate([make_repetitions(2, "deep squat"), make_recording(2)[0]])
    x[np.random.default_rng(0).random(x.shape[:2]) < 0.05] = x[50] = np.nan
    export.export_model(model, Path("stream.onnx"), input_kind="stream")
    counts, expected = Counter(), ""
    for action in train.load_model(model).segments(x):
        counts[action.name] += 1
        expected += f"{action.name} {counts[action.name]}\n"
    assert counts["deep squat"] >= 5
    (code,) = re.findall(r"(?s)```js\n(.*?)```", (ROOT / "docs/recordings.md").read_text())
    frames = [None if np.isnan(frame).all() else frame.tolist() for frame in x]
    assert run_node(f"const camera = () => {json.dumps(frames)};\n{code}") == expected


def test_each_person_gets_their_own_class_and_actions(model, monkeypatch, capsys):
    predictor = train.load_model(model)
    squats, steps = make_repetitions(2, "deep squat"), make_repetitions(4, "hurdle step")
    scene = np.full((max(len(squats), 13 + len(steps)), 2, 11, 2), np.nan, np.float32)
    scene[: len(squats), 1], scene[13 : 13 + len(steps), 0] = squats, steps + [900, 0]
    expected = [(person, *s[:3]) for person in (0, 1) for s in predictor.segments(scene[:, 1 - person])]
    assert {(person, name) for person, _, _, name in expected} == {(0, "deep squat"), (1, "hurdle step")}
    assert [action[:4] for action in predictor.segments_per_person(scene)] == expected
    stream = predictor.stream_per_person()
    assert sorted(a[:4] for a in [*(a for frame in scene for a in stream.push(frame)), *stream.close()]) == expected

    capsys.readouterr()
    run_cli("--segments --per-person --checkpoint", model, "--predict", write_file("a.npy", scene))
    assert [line.split("\t")[1:5] for line in capsys.readouterr().out.splitlines()] == [
        [*map(str, s)] for s in expected
    ]
    assert [name for name, _ in predictor.predict_per_person(scene[:45])] == ["deep squat", "hurdle step"]


def test_motionless_person_gets_a_low_probability_of_their_own(model):
    x = project_to_pixels(load_exercises(4)[1][3])
    scene = np.stack([x, x[0] + [900, 0] + 0.5 * make_noise(*x.shape)], axis=1)
    (_, acting), (_, standing) = train.load_model(model).predict_per_person(scene)
    assert standing < 0.1 < 0.5 < acting


def test_idle_lead_in_does_not_change_the_prediction(model):
    clips = [project_to_pixels(x) for *_, x in load_exercises(2)]
    delayed = [np.concatenate([x[0] + 0.5 * make_noise(3 * len(x), 11, 2), x]) for x in clips]
    expected, actual = (train.load_model(model).predict_probabilities(inputs) for inputs in (clips, delayed))
    assert (actual - expected).abs().amax(dim=1).mean() < 0.05


def test_format_1_model_gets_a_proposal_head():
    old = train.load_model(ROOT / "tests/format1/ce")
    assert old.models[0].ood_detector is None and old.stream().decoder.sizes[0] > 20
    assert old.predict_probabilities(make_noise(30, 22, 3)).sum() == pytest.approx(1)  # and answers as before


def write_recordings(directory, subjects):
    lines = ["file,start,end,class"]
    for subject in subjects:
        x, true = make_recording(subject)
        write_file(f"{directory}/s{subject}.csv", format_csv(x))
        lines += [f"s{subject}.csv,{s.start},{s.end},{s.name}" for s in true]
    return write_file(f"{directory}/segments.csv", "\n".join(lines))


@pytest.fixture(scope="module")
def recordings_run(tmp_path_factory):
    """A model that is trained on recordings whose hurdle steps have no label: its directory, result and output."""
    root = tmp_path_factory.mktemp("recordings")
    for file in (write_recordings(root / "d/train", [1, 3, 5, 9]), write_recordings(root / "d/test", [2, 4, 6, 8])):
        file.write_text(re.sub(r".*hurdle step\n?", "", file.read_text()))
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.setenv("NANOSKEL_CACHE", str(root / "cache"))
        result = run_cli(f"{TRAINING_FLAGS} --data", root / "d", "--out", root / "run")
    return root / "run", result, output.getvalue()


def test_training_on_recordings_and_scoring_them(recordings_run):
    run_directory, result, output = recordings_run
    assert (result["train_clips"], result["total"], len(result["segments"]["timelines"])) == (8, 8, 4)
    assert result["segments"]["f1_25"] >= 80 and "segment F1" in output
    assert run_cli("--eval --checkpoint", run_directory)["segments"] == result["segments"]


def test_model_that_trained_on_trimmed_clips_is_scored_on_recordings(model):
    write_recordings("d", [2, 4, 6, 8])
    assert run_cli("--eval --data d --checkpoint", model)["segments"]["frame_accuracy"] > 70


def test_whole_recording_is_held_out():
    write_recordings("d", [1, 3, 5, 9])
    held_out = run_cli("--dataset custom --data d --steps 1 --set frames=8")
    assert (held_out["train_clips"], held_out["total"], len(held_out["segments"]["timelines"])) == (9, 3, 1)


def test_unlabeled_frames_train_the_background_class(recordings_run):
    timelines = recordings_run[1]["segments"]["timelines"]
    steps = [Segment(*make_recording(subject)[1][1]) for subject in (2, 4, 6, 8)]
    false_positives = [
        recording_dataset.compute_temporal_iou(Segment(*s), step) > 0.3
        for t, step in zip(timelines, steps, strict=True)
        for s in t["found"]
    ]
    assert len(false_positives) >= 6 and sum(false_positives) <= 1


@pytest.mark.parametrize(
    "line,cause",
    [
        ("s1.csv,5000,5010,a", "line 8: ends at 5010, but .*s1.csv has"),
        ("gone.csv,1,5,a", "line 8: there is no recording 'gone.csv'"),
        ("s1.csv,9,9,a", "line 8: expected a start before an end"),
        ("s1.csv,-3,9,a", "line 8: expected a start"),
        ("s1.csv,1.5,9,a", "line 8: expected a start"),
        ("s1.csv,3,9,a", "line 8: overlaps .*line 2"),
    ],
)
def test_invalid_segment_is_refused_by_line(line, cause):
    labels = write_recordings("d", [1, 3])
    labels.write_text(f"{labels.read_text()}\n{line}")
    with pytest.raises(data.DataError, match=f"segments.csv {cause}"):
        run_cli("--dataset custom --data d --steps 1")


def test_segment_f1_and_frame_accuracy():
    true = [(0, 10, "a"), (20, 30, "b"), (40, 50, "a")]
    found = [(0, 6, "a"), (6, 10, "a"), (27, 30, "b"), (40, 50, "b")]  # a hit, a duplicate, 0.3, the wrong class
    scores = recording_dataset.compute_segment_metrics([dict(frames=100, true=true, found=found)])
    assert scores == pytest.approx(dict(f1_25=400 / 7, f1_50=200 / 7, frame_accuracy=83))


def test_segments_and_predict_flags_require_each_other():
    for flags in ("--segments", "--checkpoint m --predict -"):
        with pytest.raises(UsageError, match="--segments"):
            run_cli(flags)
