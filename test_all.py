"""The papers, as tests, in reading order: losses, models, views, benchmarks, recipes, learning.

Each equation stands here once more, as a plain loop. The plumbing's tests are in tests/, and `pytest` runs both.
Those that need all_sqe.zip or ntu_names.txt.gz look in $NANOSKEL_TEST_DATA, and skip without it.
"""

import gzip
import itertools
import json
import math
import os
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import conmlp
import data
import losses
import sgn_sha
import train


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOSKEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(train, "PROBE", replace(train.PROBE, steps=100, epochs=0))  # only for speed
    monkeypatch.setattr(train.proposals, "get_window_budget", lambda *_: 32)  # likewise
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def uiprmd():
    return data.load()


def get_external_file(name):
    path = Path(__file__).parent / os.environ.get("NANOSKEL_TEST_DATA", "downloads") / name
    return path if path.exists() else pytest.skip(f"{name} is not in $NANOSKEL_TEST_DATA")


def run_training(recipe="paper", **options):
    """On UI-PRMD, unless `options` name other data. Nothing is written."""
    runtime = train.RuntimeConfig("cpu", precision="fp32")
    return train.train(train.TrainConfig(recipe=recipe, runtime=runtime, **options))


def resolve_config(recipe="paper", **options):
    config = train.TrainConfig(recipe=recipe, runtime=train.RuntimeConfig("cpu"), **options)
    return train.resolve_benchmark_config(config)


# ---------------------------------------------------------------------------------------------
# losses.py


def compute_eq2_by_loop(z, labels, t):
    z = [row / row.norm() for row in z.double()]
    terms = []
    for i in range(len(z)):
        others = [a for a in range(len(z)) if a != i]
        denominator = sum(math.exp(z[i] @ z[a] / t) for a in others)
        if positives := [p for p in others if labels[p] == labels[i]]:
            terms.append(-sum(math.log(math.exp(z[i] @ z[p] / t) / denominator) for p in positives) / len(positives))
    return sum(terms) / max(1, len(terms))


def compute_eq1_by_loop(z1, z2, t):
    z, n = [row / row.norm() for row in torch.cat([z1, z2]).double()], 2 * len(z1)
    probabilities = [
        math.exp(z[i] @ z[(i + n // 2) % n] / t) / sum(math.exp(z[i] @ z[a] / t) for a in range(n) if a != i)
        for i in range(n)
    ]
    return -sum(map(math.log, probabilities)) / n


@pytest.mark.parametrize("temperature", [0.005, 0.07, 0.5])
@pytest.mark.parametrize(
    "scale,dtype", [(1, torch.float32), (1e3, torch.float32), (1e-3, torch.float32), (1, torch.bfloat16)]
)
def test_losses_equal_their_equations(temperature, scale, dtype):
    for labels in ([0, 1, 1, 3], [0, 1, 2, 3], [2] * 6, torch.randint(4, (12,)).tolist()):
        z = (scale * torch.randn(len(labels), 16)).to(dtype).requires_grad_()
        with torch.autocast("cpu"):
            supcon = losses.supcon(z, torch.tensor(labels), temperature)
            nt_xent = losses.nt_xent(*z.chunk(2), temperature)
        assert supcon.item() == pytest.approx(compute_eq2_by_loop(z.detach(), labels, temperature), abs=1e-4)
        assert nt_xent.item() == pytest.approx(compute_eq1_by_loop(*z.detach().chunk(2), temperature), abs=1e-4)
        assert torch.autograd.grad(supcon + nt_xent, z)[0].isfinite().all()


def test_losses_on_degenerate_batches():
    assert losses.nt_xent(torch.ones(8, 4), torch.ones(8, 4)).item() == pytest.approx(losses.get_collapsed_loss(8))
    for z in (torch.zeros(4, 3, requires_grad=True), torch.ones(1, 3, requires_grad=True)):
        loss = losses.supcon(z, torch.zeros(len(z)))
        assert loss.isfinite() and torch.autograd.grad(loss, z)[0].isfinite().all()
    with pytest.raises(ValueError, match="temperature"):
        losses.nt_xent(torch.ones(2, 2), torch.ones(2, 2), 0)


# ---------------------------------------------------------------------------------------------
# sgn_sha.py and conmlp.py


def randomize_weights(model):
    """In float64, and with no weight or statistic left at a value that could hide a mistake."""
    model = model.double()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(0.5 + torch.rand_like(tensor) if "var" in name else tensor + 0.05 * torch.randn_like(tensor))
    return model


def sum_costs(rows):
    return sum(row.params for row in rows), sum(row.macs for row in rows)


def test_sizes_are_the_papers():
    with torch.device("meta"):
        assert sum_costs(sgn_sha.SGN(60, 25).costs()) == (691_048, pytest.approx(168.4e6, abs=5e4))
        assert sum_costs(sgn_sha.SGNSHA(60, 25).costs()) == (324_904, pytest.approx(60.4e6, abs=5e4))
        assert sum_costs(conmlp.ConMLP(60).costs()[:-1] + conmlp.ProjectionHead(256).costs()) == (
            11_619_456,
            11_618_304,
        )
        assert sum_costs(conmlp.ResNet50(60).costs()[:-1])[0] == 23_671_424


@pytest.mark.parametrize(
    "make,shape",
    [
        (lambda: sgn_sha.SGN(60, 25), (20, 25, 3)),
        (lambda: sgn_sha.SGN(7, 17, coords=2, frames=12), (12, 17, 2)),
        (lambda: sgn_sha.SGNSHA(60, 25), (20, 25, 3)),
        (lambda: sgn_sha.SGNSHA(3, 1), (20, 1, 2)),
        (lambda: sgn_sha.SGNSHA(10, 33, heads=5), (20, 33, 3)),
        (lambda: conmlp.ConMLP(60), conmlp.NTU_SHAPE),
        (lambda: conmlp.ConMLP(4, (8, 1, 17, 2), width=16), (8, 1, 17, 2)),
        (lambda: conmlp.ResNet50(60), conmlp.NTU_SHAPE),
        (lambda: conmlp.ResNet50(5, (9, 1, 17, 2)), (9, 1, 17, 2)),
        (lambda: conmlp.ProjectionHead(2048, hidden=True), (2048,)),
    ],
)
def test_hand_counts_equal_torchs_counter(make, shape):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = make()
        model(torch.randn(1, *shape))
    assert sum_costs(model.costs()) == (sum(p.numel() for p in model.parameters()), counter.get_total_flops() / 2)


@pytest.mark.parametrize("heads", [0, 1, 2])  # 0 is SGN
@torch.no_grad()
def test_networks_equal_a_loop_over_frames_and_joints(heads):
    T, J = 3, 4
    net = randomize_weights(sgn_sha.SGNSHA(5, J, heads, frames=T) if heads else sgn_sha.SGN(5, J, frames=T)).eval()
    x, act, d = torch.randn(T, J, 3).double(), F.leaky_relu if heads else F.relu, net.dynamics

    def norm(bn, v):
        return (v - bn.running_mean) / (bn.running_var + bn.eps).sqrt() * bn.weight + bn.bias

    def embed(layer, v):
        return act(layer.fc2(act(layer.fc1(v))))

    def attend(layer, inputs, values, i, scale):
        scores = torch.stack([layer.query(inputs[i]) @ layer.key(inputs[j]) / scale for j in range(J)])
        return sum(w * value for w, value in zip(scores.softmax(0), values, strict=True))

    def apply_residual_fc(layer, a, b):
        return act(norm(layer.norm, layer.fc(a) + layer.residual(b)))

    frames = []
    for t in range(T):
        p = embed(d.position, norm(d.position_norm, x[t].flatten()).view(J, 3))
        v = embed(d.velocity, norm(d.velocity_norm, (x[t] - x[max(t - 1, 0)]).flatten()).view(J, 3))
        joint_type = [embed(net.joint_type, torch.eye(J).double()[j]) for j in range(J)]
        frame_index = embed(net.frame_index, torch.eye(T).double()[t])
        if heads:
            z = [torch.cat([p[j], v[j]]) + joint_type[j] for j in range(J)]
            a = [torch.cat([attend(head, z, z, j, 128**0.5) for head in net.heads]) for j in range(J)]
            out = [
                torch.cat(
                    [
                        apply_residual_fc(net.residual_fc2, apply_residual_fc(net.residual_fc1, a[j], z[j]), z[j]),
                        frame_index,
                    ]
                )
                for j in range(J)
            ]
        else:
            out = z = [torch.cat([p[j] + v[j], joint_type[j]]) for j in range(J)]
            for gcn in net.gcns:
                out = [apply_residual_fc(gcn, attend(net.graph, z, out, j, 1), out[j]) for j in range(J)]
            out = [joint + frame_index for joint in out]
        frames.append(torch.stack(out).amax(0))
    f = net.frame_level
    kernel = f.conv3.weight.view(-1, 3, 256).mT
    hidden = act(norm(f.norm3, F.conv1d(torch.stack(frames).T, kernel, f.conv3.bias, padding=1).T))
    assert_close(net(x[None])[0], net.classifier(act(norm(f.norm1, f.conv1(hidden))).amax(0)))


@torch.no_grad()
def test_conmlp_equals_its_definition():
    net, x = randomize_weights(conmlp.ConMLP(3, (4, 2, 5, 3), width=8)).eval(), torch.randn(1, 4, 2, 5, 3).double()
    h = torch.stack([row @ x.flatten() for row in net.fc1.weight]) + net.fc1.bias
    h = h * (1 + torch.erf(h / 2**0.5)) / 2
    h = (h - h.mean()) / (h.var(correction=0) + 1e-6).sqrt() * net.norm.weight + net.norm.bias
    assert_close(net.encode(x)[0], net.fc2.weight @ h + net.fc2.bias)
    assert_close(conmlp.ProjectionHead(8)(torch.randn(3, 8)).norm(dim=1), torch.ones(3))


@torch.no_grad()
def test_resnet50_equals_its_definition():
    net, x = randomize_weights(conmlp.ResNet50(3, (4, 2, 5, 3))).eval(), torch.randn(2, 4, 2, 5, 3).double()
    y = F.relu(net.stem(x.reshape(2, 4, 10, 3)))
    for i, block in enumerate(net.blocks):
        shortcut = block.shortcut(y) if i in (0, 3, 7, 13) else y  # stages of 3, 4, 6 and 3 blocks
        y = F.relu(block.expand(F.relu(block.conv(F.relu(block.reduce(y))))) + shortcut)
    assert i == 15 and y.shape == (2, 2048, 2, 1)
    assert_close(net.encode(x), y.mean(dim=(2, 3)))
    head, features = conmlp.ProjectionHead(8, hidden=True), torch.randn(3, 8)
    assert_close(head(features), F.normalize(head.out(F.relu(head.hidden(features)))))


@pytest.mark.parametrize(
    "method,next_layer,rate",
    [("sgn", "frame_level.conv1", 0.2), ("sgn_sha", "frame_level.conv1", 0.2), ("conmlp", "fc2", 0.6)],
)
def test_dropout_is_the_papers(method, next_layer, rate):
    config = resolve_config(method=method)
    net, seen = train.make_network(config, 10), []
    net.get_submodule(next_layer).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    net(torch.randn(16, *config.input_shape))
    dropped = (seen[0] == 0).view(16, -1, seen[0].shape[-1]).all(dim=1)  # in the SGNs, from all frames at once
    assert dropped.float().mean() == pytest.approx(rate, abs=0.04)


def test_weights_are_initialized_as_in_the_authors_code():
    sgn, sha, mlp = sgn_sha.SGN(60, 25), sgn_sha.SGNSHA(60, 25), conmlp.ConMLP(60, (10, 2, 25, 3))
    assert not any(layer.fc.weight.any() for layer in [*sgn.gcns, sha.residual_fc1])
    stds = [layer.weight.std().item() for layer in (sgn.graph.query, sgn.frame_level.conv3, mlp.fc1)]
    assert stds == pytest.approx([(2 / 256) ** 0.5, (2 / 768) ** 0.5, (2 / (1500 + 256)) ** 0.5], rel=0.02)


# ---------------------------------------------------------------------------------------------
# data.py: views


def make_ramp_clips(*lengths, second=()):
    """Clips whose every coordinate is the frame's number from 1; a second person's is its negative."""
    arrays = [np.arange(1.0, T + 1)[:, None, None, None] * np.ones((2, 2, 3)) for T in lengths]
    for x in arrays:
        x[:, 1] *= -1.0 * np.isin(np.arange(len(x)), second)[:, None, None]
    return data.make_clips(arrays, 2, 3, center_fn=lambda poses, first: poses)


@pytest.mark.parametrize("length", [1, 2, 7, 19, 20, 39, 40, 201])
def test_sampling_takes_one_frame_from_each_segment(length):
    x = data.make_batch(make_ramp_clips(5, length, 5), torch.ones(500, dtype=torch.long), data.View())[..., 0, 0] - 1
    edges = torch.arange(21) * length / 20
    assert (x >= edges[:-1].floor()).all() and (x < edges[1:]).all()
    assert x.unique().tolist() == list(range(length))  # every frame can be drawn, and no padding


def test_scoring_takes_five_fixed_samplings_and_no_augmentation():
    view = data.View(4, rotate=(1, 1, 1), shear=1, reverse=True, scale=0.5, warp=1, outlier_prob=0.5)
    x = data.scoring_views(make_ramp_clips(40), torch.tensor([0]), view)[0, :, :, 0, 0] - 1
    assert x.tolist() == [[start + offset for start in (0, 10, 20, 30)] for offset in (1, 3, 5, 7, 9)]


def test_time_warp_exponent_is_log_uniform():
    x = data.make_batch(make_ramp_clips(1000), torch.zeros(500, dtype=torch.long), data.View(200, warp=0.7))[..., 0, 0]
    power = (x[:, 100] / 1000).log() / math.log(0.5)  # the middle of the view lies at 0.5^p
    assert (x.diff(dim=1) >= 0).all() and x.min() >= 1 and x.max() <= 1000
    assert (power.log().min(), power.log().max()) == pytest.approx((-0.7, 0.7), abs=0.04)


def test_outliers_displace_a_fraction_of_joints_by_at_most_25_cm():
    view = data.View(20, 2, zero_pad=True, outlier_prob=0.1)
    x = data.make_batch(make_ramp_clips(20), torch.zeros(200, dtype=torch.long), view)
    off = x[:, :, 0] - torch.arange(1, 21)[:, None, None]
    assert off.any(dim=-1).float().mean() == pytest.approx(0.1, abs=0.015)
    assert (off.min(), off.max()) == pytest.approx((-0.25, 0.25), abs=0.01) and not x[:, :, 1].any()


def test_motion_scale_scales_displacements_and_joint_offset_is_constant_in_time():
    view, index = data.View(3, 2, zero_pad=True), torch.zeros(300, dtype=torch.long)
    x = data.make_batch(make_ramp_clips(3), index, replace(view, motion_scale=0.4))[:, :, 0, 0, 0]
    assert_close(x, 2 + (factor := x[:, 2:] - 2) * torch.tensor([-1, 0, 1]))
    assert (factor.min(), factor.max()) == pytest.approx((0.6, 1.4), abs=0.02)
    x = data.make_batch(make_ramp_clips(3), index, replace(view, joint_offset=0.1))
    off = x[:, :, 0] - torch.arange(1, 4)[:, None, None]
    assert_close(off[:, 0], off[:, 2])
    assert (off.min(), off.max()) == pytest.approx((-0.1, 0.1), abs=0.01) and not x[:, :, 1].any()
    assert (off[:, 0, 0] != off[:, 0, 1]).all()


def test_quadratic_rotations_are_mostly_small(uiprmd):
    view, index = data.View(1, 1, zero_pad=True), torch.zeros(1000, dtype=torch.long)
    clean, x = (
        data.make_batch(uiprmd.train, index, v)
        for v in (view, replace(view, rotate=(0, 1, 0), quadratic_rotation=True))
    )
    angles = torch.linalg.lstsq(clean[:, 0, 0].double(), x[:, 0, 0].double()).solution[:, 2, 0].asin()
    assert (angles.min(), angles.abs().median(), angles.max()) == pytest.approx((-1, 0.25, 1), abs=0.04)


@pytest.mark.parametrize("wait", [0, 100, 200])
def test_motion_sampling_finds_the_action_wherever_it_lies(wait):
    path = 1 + np.concatenate([np.zeros(wait), np.linspace(0, 1, 200), np.ones(200 - wait)])
    clips = data.make_clips([np.ones((400, 1, 2, 3)) * path[:, None, None, None]], 2, 3)
    x = data.scoring_views(clips, torch.tensor([0]), data.View(4, motion_sampling=0.99, views=1))
    assert x[0, 0, :, 0, 0].tolist() == pytest.approx([1 / 8, 3 / 8, 5 / 8, 7 / 8], abs=0.03)


@pytest.mark.parametrize("wait", [0, 300, 600])
@pytest.mark.parametrize("actor", [0, 1])
def test_trimming_skips_idle_ends_but_keeps_the_timing_between_them(wait, actor):
    action = np.concatenate([np.linspace(0, 3, 150), np.full(300, 3), np.linspace(3, 4, 150)])  # with a pause inside
    x = np.ones((1200, 2, 2, 3))
    x[:, actor] += np.concatenate([np.zeros(wait), action, np.full(600 - wait, 4)])[:, None, None]
    view = data.View(8, num_persons=2, motion_sampling=0.99, trim_idle=True, views=1)
    samples = data.scoring_views(data.make_clips([x], 2, 3), torch.tensor([0]), view)[0, 0, :, actor, 0, 0]
    assert samples[2:6].tolist() == [3] * 4
    assert samples[0] < 1 < samples[1] < 3 < samples[6] + 0.01 < samples[7]


@pytest.mark.parametrize("frames", [2, 7, 8])
def test_sorted_features_are_sorted_positions_and_velocities(uiprmd, frames):
    view, index = data.View(frames, 1, views=2), torch.arange(0, 500, 9)
    x, found = (data.scoring_views(uiprmd.train, index, v) for v in (view, replace(view, sorted_features=True)))
    extra = [y.sort(dim=2).values for y in (x - x.mean(dim=2, keepdim=True), x.diff(dim=2, prepend=x[:, :, -1:]))]
    assert_close(found, torch.cat([x, *extra], dim=-1))
    assert found.shape[1:] == (2, frames, 1, 22, 9)


def test_a_token_holds_its_samples_bones_distances_and_deviation(uiprmd):
    index, parents = torch.tensor([0, 300]), list(uiprmd.train.layout.parents)
    samples = data.scoring_views(uiprmd.train, index, data.View(6, views=1))[:, 0]  # (B, 6, J, 3)
    view = data.View(2, views=1, tubelet=3, bones=True, distances=11, deviation=True)
    tokens = data.scoring_views(uiprmd.train, index, view)[:, 0]
    for b, t, j in itertools.product(range(2), range(2), range(22)):
        poses, expected = samples[b, 3 * t : 3 * t + 3], []
        for pose in poses:
            bone = pose[j] - pose[parents[j]]
            expected += [pose[j], bone / bone.norm().clamp(min=1e-3)]
        expected += [(poses[:, j] - poses[:, other]).mean(dim=0).norm()[None] for other in range(0, 22, 2)]
        assert_close(tokens[b, t, j], torch.cat([*expected, samples[b, :, j].std(dim=0, correction=0)]))


def test_interpolation_is_linear_and_ignores_an_absent_person():
    x = data.scoring_views(
        make_ramp_clips(3, second=[1]), torch.tensor([0]), data.View(4, 2, interpolate=True, views=1)
    )
    assert x[0, 0, :, :, 0, 0].T.tolist() == [[1.25, 1.75, 2.25, 2.75], [0, 0, -2, -2]]


def test_first_of_two_scoring_views_is_mirrored(uiprmd):
    index, view = torch.tensor([250]), data.View(4, mirror=True, views=2)
    plain, found = (data.scoring_views(uiprmd.train, index, replace(view, mirror_views=on))[0] for on in (False, True))
    assert_close(found[0], plain[0][:, uiprmd.train.layout.flip_indices] * torch.tensor([-1, 1, 1]))
    assert_close(found[1], plain[1])


@pytest.mark.parametrize("strength", [1.0, 0.4])
def test_strength_narrows_an_augmentation_but_not_the_fraction_of_outliers(strength):
    clips, index = make_ramp_clips(1), torch.zeros(2000, dtype=torch.long)
    plain = data.make_batch(clips, index, data.View(1))
    offsets = data.make_batch(clips, index, data.View(1, outlier_prob=0.1), strength=strength) - plain
    assert offsets.abs().max().item() == pytest.approx(0.25 * strength, rel=0.03)
    assert (offsets != 0).float().mean().item() == pytest.approx(0.1, abs=0.02)


def test_two_persons_are_interleaved_for_sgn_and_keep_their_slots_for_conmlp():
    clips, index = make_ramp_clips(3, second=[1]), torch.tensor([0])
    assert data.make_batch(clips, index, data.View(4))[0, :, 0, 0].tolist() == [1, 2, -2, 3]
    assert data.make_batch(clips, index, data.View(4, 2, zero_pad=True))[0, :, :, 0, 0].T.tolist() == [
        [1, 2, 3, 0],
        [0, -2, 0, 0],
    ]


@pytest.mark.parametrize("length", [20, 40, 50, 70, 80, 100, 200])
def test_every_scoring_view_shows_both_interleaved_persons(length):
    x = data.scoring_views(make_ramp_clips(length, second=range(length)), torch.tensor([0]), data.View())[0, :, :, 0, 0]
    is_first_person = (x > 0).float()  # (V, T)
    assert is_first_person.mean(dim=1).min() >= 0.2
    assert is_first_person.mean(dim=1).max() <= 0.8
    assert is_first_person.mean().item() == pytest.approx(0.5, abs=0.1)


def test_tuned_view_takes_its_layout_and_persons_from_the_dataset(uiprmd):
    assert data.make_batch(uiprmd.train, torch.arange(4), train.TUNED.view).shape == (4, 12, 22, 3)
    pairs = replace(make_ramp_clips(5, second=[1]), layout=data.make_layout([0, 0]))
    assert data.make_batch(pairs, torch.tensor([0]), train.TUNED.view).shape == (1, 12, 4, 3)
    assert data.make_batch(pairs, torch.tensor([0]), data.TOKEN_VIEW).shape == (1, 6, 4, 46)
    with pytest.raises(ValueError, match="flip_indices"):
        data.make_batch(make_ramp_clips(5), torch.tensor([0]), train.TUNED.view)


@pytest.mark.parametrize("name,value", [("stream", "velocity"), ("frames", 0), ("rotate", 0.3), ("scale", math.nan)])
def test_view_rejects_invalid_field(name, value):
    with pytest.raises(ValueError, match=f"{name}: expected"):
        data.View(**{name: value})


def test_two_concatenated_persons_share_a_centre_and_come_in_either_order():
    view = data.View(2, 2, zero_pad=True, shared_center=True, concat_persons=True)
    x = data.make_batch(make_ramp_clips(2, second=[1]), torch.zeros(200, dtype=torch.long), view)  # (B, T, 2 J, C)
    seen = Counter(map(tuple, x[:, :, ::2, 0].flatten(1).tolist()))
    assert set(seen) == {(1, 1, 2, -2), (1, 1, -2, 2)} and min(seen.values()) > 70  # alone, one takes both slots
    x = data.scoring_views(
        make_ramp_clips(2, second=[0, 1]), torch.tensor([0]), replace(view, zero_pad=False, relative=True)
    )
    assert x[0, :, 1, ::2, 0].tolist() == [[-2, 2]] * 2 + [[2, -2]] * 3  # the distance between them is kept


def test_reversal_leaves_the_padding_at_the_end():
    x = data.make_batch(
        make_ramp_clips(3, 8), torch.arange(2).repeat(200), data.View(4, 1, zero_pad=True, reverse=True)
    )
    seen = Counter(map(tuple, x[:, :, 0, 0, 0].tolist()))
    assert set(seen) == {(1, 2, 3, 0), (3, 2, 1, 0), (1, 3, 5, 7), (8, 6, 4, 2)} and min(seen.values()) > 70


@pytest.mark.parametrize("frames", [80, 300])  # long clips take a faster path
@pytest.mark.parametrize(
    "change", [dict(rotate=(0.3, 0.3, 0.3)), dict(rotate=(0, 1, 0)), dict(shear=1.0), dict(scale=0.3)]
)
def test_spatial_transform_is_one_matrix_for_each_clip(uiprmd, frames, change):
    view, index = data.View(frames, 2, zero_pad=True), torch.zeros(64, dtype=torch.long)
    clean = data.make_batch(uiprmd.train, index, view).flatten(1, 3).double()
    x = data.make_batch(uiprmd.train, index, replace(view, **change)).flatten(1, 3).double()
    matrix = torch.linalg.lstsq(clean, x).solution
    assert_close(clean @ matrix, x, atol=1e-5, rtol=0)
    diagonal, corner = matrix.diagonal(dim1=1, dim2=2), matrix[:, 2, 0]
    if "shear" in change:  # ConMLP 3.1
        assert (diagonal - 1).abs().max() < 1e-5 and -1 <= corner.min() < -0.8 and 0.8 < corner.max() <= 1
    elif "scale" in change:
        assert (matrix - diagonal.diag_embed()).abs().max() < 1e-5 and (diagonal[:, 0] != diagonal[:, 1]).all()
        assert (diagonal.min(), diagonal.max()) == pytest.approx((0.7, 1.3), abs=0.02)
    else:
        assert (matrix @ matrix.mT - torch.eye(3)).abs().max() < 1e-5 and (matrix.det() > 0).all()
        limit = change["rotate"][1]
        assert (corner.asin().min(), corner.asin().max()) == pytest.approx((-limit, limit), rel=0.15)
        assert ((diagonal[:, 1] - 1).abs().max() < 1e-5) == (limit == 1)  # a rotation about y leaves heights alone


@pytest.mark.parametrize("stream", ["joint", "bone", "joint_motion", "bone_motion"])
def test_streams_follow_their_definitions_and_leave_absent_persons_at_zero(uiprmd, stream):
    parents = (0, *range(21))
    view, index = data.View(20, 2, zero_pad=True, parents=parents), torch.arange(8)
    x = data.make_batch(uiprmd.train, index, view)
    if "bone" in stream:
        x = torch.stack([x[..., j, :] - x[..., p, :] for j, p in enumerate(parents)], dim=3)
    if "motion" in stream:
        x = x.diff(dim=1, prepend=x[:, :1])
    assert_close(data.make_batch(uiprmd.train, index, replace(view, stream=stream)), x)
    x = data.make_batch(uiprmd.train, index, replace(view, stream=stream, relative=True, outlier_prob=0.5, shear=1))
    assert x[:, :, 0].any() and not x[:, :, 1].any()


def test_relative_joints_keep_a_fifth_of_the_bodys_movement():
    x = data.make_batch(make_ramp_clips(5), torch.tensor([0]), data.View(5, 1, zero_pad=True, relative=True))
    assert x[0, :, 0, 0, 0].tolist() == pytest.approx([-0.4, -0.2, 0, 0.2, 0.4])


def test_mirroring_swaps_left_and_right(uiprmd):
    flip_indices = (*range(9), 13, 10, 11, 12, 9, *range(14, 22))  # the hands
    view, index = (
        data.View(20, 1, zero_pad=True, flip_indices=flip_indices, mirror=True),
        torch.zeros(200, dtype=torch.long),
    )
    clean = data.make_batch(uiprmd.train, index, view, augment=False)[0, :, 0]
    mirrored = [x[:, 0] for x in data.make_batch(uiprmd.train, index, view) if not torch.equal(x[:, 0], clean)]
    assert_close(mirrored[0][:, [9, 13, 5]], clean[:, [13, 9, 5]] * torch.tensor([-1, 1, 1]))
    assert 75 < len(mirrored) < 125


def test_a_dataloader_gives_each_clip_once(uiprmd):
    x, y = map(torch.cat, zip(*torch.utils.data.DataLoader(uiprmd.train, batch_size=64), strict=True))
    assert x.shape == (500, 20, 22, 3) and torch.equal(y, uiprmd.train.labels)
    assert make_ramp_clips(2, 3).viewed(data.View(4, 1, zero_pad=True))[1][0][:, 0, 0, 0].tolist() == [1, 2, 3, 0]


# ---------------------------------------------------------------------------------------------
# data.py: benchmarks


def make_body_track(frames, seed=0, travel=0.0, wide=False):
    """{frame: pose} of something upright (or, if `wide`, of a table) that moves `travel` meters."""
    noise = np.random.default_rng(seed).normal(size=(25, 3))
    pose = noise * ([0.5, 0.1, 0.05] if wide else [0.05, 0.5, 0.05]) + [0, 0, 3]
    return {t: np.float32(pose + [0, 0, travel * i / len(frames)]) for i, t in enumerate(frames)}


def format_ntu_skeleton(*bodies, frames=None, newline="\r\n"):
    lines = [frames or 1 + max(max(body) for body in bodies)]
    for t in range(lines[0]):
        visible = [(72057594037931101 + i, body[t]) for i, body in enumerate(bodies) if t in body]  # IDs above 2^53
        lines.append(len(visible))
        for body_id, pose in visible[:: -1 if t % 2 else 1]:  # their order changes from frame to frame
            lines += [f"{body_id} 0 1 1 1 1 0 0.02 0.05 2", 25]
            lines += [f"{x:.9G} {y:.9G} {z:.9G} NaN NaN 1012.5 -NaN 0 0 0 0 2" for x, y, z in pose]
    return newline.join(map(str, lines)) + newline


def write_file(name, text):
    Path(name).write_bytes(text.encode())
    return name


A, B = make_body_track(range(30), 1, travel=2), make_body_track(range(30), 2)
LATE, EARLY = make_body_track(range(14, 30), 3, travel=1), make_body_track(range(15), 4, travel=3)
AWAY = make_body_track([*range(8), *range(20, 30)], 5)


@pytest.mark.parametrize(
    "bodies,expected",
    [
        ([A], [A]),
        ([make_body_track([3], wide=True)], [make_body_track([3], wide=True)]),  # a lone body is never dropped
        ([B, A], [A, B]),  # ranked by motion
        ([AWAY], [AWAY]),  # empty frames are dropped
        ([A, AWAY], [A, AWAY]),  # a second person keeps true times
        ([A, make_body_track(range(11))], [A]),  # 1. too short
        ([A, make_body_track(range(12))], [A, make_body_track(range(12))]),
        (
            [make_body_track(range(5)), make_body_track(range(9), 7)],
            [make_body_track(range(9), 7)],
        ),  # all too short: the longest
        ([make_body_track(range(30), travel=9, wide=True), B], [B]),  # 2. furniture
        (
            [make_body_track(range(30), 8, wide=True), make_body_track(range(30), 9, wide=True)],
            [make_body_track(range(30), 9, wide=True)],
        ),
        ([make_body_track(range(9)) | make_body_track(range(9, 30), wide=True), A], [A]),  # 70% noisy
        (
            [make_body_track(range(10)) | make_body_track(range(10, 30), wide=True), A],
            [A, make_body_track(range(10)) | make_body_track(range(10, 30), wide=True)],
        ),
        ([EARLY, LATE], [EARLY | LATE]),  # 4. one shared frame is no overlap
        (
            [make_body_track(range(30), 1, travel=9), EARLY, LATE, B],
            [make_body_track(range(30), 1, travel=9), EARLY | LATE],
        ),
    ],
)
def test_bodies_are_chosen_by_the_published_rule(bodies, expected):
    times = sorted(set().union(*expected))
    clip = data.read_clip(write_file("clip.skeleton", format_ntu_skeleton(*bodies, frames=32)))
    assert clip.dtype == np.float32
    np.testing.assert_array_equal(clip, [[body.get(t, np.zeros((25, 3))) for body in expected] for t in times])


def test_noisy_frames_do_not_count_as_motion():
    jumpy = make_body_track(range(20), 1) | make_body_track(range(20, 30), travel=30, wide=True)
    np.testing.assert_array_equal(data.read_clip(write_file("c.skeleton", format_ntu_skeleton(jumpy, A)))[0, 0], A[0])


def test_skeleton_numbers_are_read_as_they_are():
    pose = A[0].copy()
    pose[3], pose[4, 0] = 0, -9.2e-5
    for newline in ("\n", "\r\n"):
        assert (data.read_clip(write_file("c.SKELETON", format_ntu_skeleton({0: pose}, newline=newline))) == pose).all()


def test_skeleton_file_truncated_anywhere_is_refused_by_name():
    text = format_ntu_skeleton(make_body_track(range(3)), make_body_track(range(3), 1)).rstrip()
    for cut in [0, len(text) - 1, *np.random.default_rng(0).integers(len(text), size=200)]:
        with pytest.raises(data.InvalidClipError, match="cut.skeleton: truncated"):
            data.read_clip(write_file("cut.skeleton", text[:cut]))
    with pytest.raises(data.EmptyClipError, match="empty.skeleton: no body"):
        data.read_clip(write_file("empty.skeleton", "2\n0\n0\n"))


def test_ntu_splits_give_the_official_counts():
    names = gzip.decompress(get_external_file("ntu_names.txt.gz").read_bytes()).decode().split()
    official = [("ntu60", "xview", 37646, 18932), ("ntu60", "xsub", 40091, 16487)]
    for dataset, split, *counts in [*official, ("ntu120", "xsub", 63026, 50919), ("ntu120", "xset", 54468, 59477)]:
        subsets = Counter(
            at.subset for name in names if (at := data.parse_clip_name(dataset, split, f"{name}.skeleton"))
        )
        assert (
            [subsets["train"], subsets["test"]]
            == counts
            == list(data.BENCHMARKS[dataset].splits[split].official_counts)
        )


def test_ntu_tests_on_camera_1_odd_setups_and_the_unlisted_subjects():
    def get_subset(dataset, split, setup=1, camera=1, subject=1):
        return data.parse_clip_name(dataset, split, f"S{setup:03}C{camera:03}P{subject:03}R001A001.skeleton").subset

    assert [get_subset("ntu60", "xview", camera=c) for c in (1, 2, 3)] == ["test", "train", "train"]
    assert [get_subset("ntu120", "xset", setup=s) for s in (1, 2, 31)] == ["test", "train", "test"]
    assert [get_subset("ntu60", "xsub", subject=p) for p in (2, 3, 38, 40)] == ["train", "test", "train", "test"]


def test_a_clip_is_centered_on_the_first_persons_first_mid_spine():
    write_file("S001C002P001R001A003.skeleton", format_ntu_skeleton(A, AWAY))
    d = data.load("ntu60", "xview", ["."])
    x = data.make_batch(d.train, torch.tensor([0]), data.View(30, 2, zero_pad=True))[0].numpy()
    np.testing.assert_array_equal(x[25], np.stack([A[25], AWAY[25]]) - A[0][1])
    assert not x[10, 1].any() and d.classes[d.train.labels[0]] == "brushing teeth"


def test_ucla_has_its_counts_and_its_labels():
    ucla = data.load("ucla", paths=[get_external_file("all_sqe.zip")])  # xview is the default
    assert (len(ucla.train), len(ucla.test)) == (1020, 464)
    with zipfile.ZipFile(get_external_file("all_sqe.zip")) as archive:
        names = sorted(name for name in archive.namelist() if name.endswith("v03.json") and "__MACOSX" not in name)
        assert [int(json.loads(archive.read(name))["label"]) - 1 for name in names] == ucla.test.labels.tolist()
    for split in ("view1to2", "view2to1"):  # tuning never sees view 3
        assert data.parse_clip_name("ucla", split, "a01_s01_e00_v03.json").subset == "unused"


def test_uiprmd_tests_on_other_subjects(uiprmd):
    subsets = {entry.subject: entry.subset for _, entry in data.find_benchmark_clips("uiprmd", None, []).values()}
    assert subsets == {subject: "train" if subject % 2 else "test" for subject in range(1, 11)}
    assert uiprmd.train.labels.bincount().tolist() == uiprmd.test.labels.bincount().tolist() == [50] * 10


# ---------------------------------------------------------------------------------------------
# train.py


def test_recipes_are_the_papers():
    def get_fields(method, loss="ce", dataset="ntu60", split="xsub"):
        r = train.get_paper_recipe(method, loss, dataset, split)
        return r.view, r.optimizer, r.lr, r.weight_decay, r.schedule, r.batch_size, r.epochs, r.steps, r.smoothing

    narrow, wide, padded = data.View(20, rotate=(0.3,) * 3), data.View(20, rotate=(0.5,) * 3), data.View(300, 2, True)
    assert get_fields("sgn") == (narrow, "adam", 0.001, 0.0001, "milestones", 64, 120, 0, 0.1)
    assert get_fields("sgn_sha") == (narrow, "adam", 0.001, 0.0005, "exponential", 64, 120, 0, 0.1)
    assert get_fields("sgn_sha", "ce", "ucla", "xview")[:3] == (wide, "adam", 0.01)
    for method in ("conmlp", "resnet50"):
        assert get_fields(method) == (padded, "sgd", 0.001, 0.0005, "cosine", 512, 0, 5000, 0.0)
        assert (
            get_fields(method, "ntxent")[0] == get_fields(method, "supcon")[0] == replace(padded, shear=1, reverse=True)
        )
        assert train.get_paper_recipe(method, "ntxent", "ntu60", "xsub").temperature == 0.07


def test_the_tuned_recipe_is_the_documented_one():
    sha, mlp = train.get_tuned_recipe("sgn_sha", "ce"), train.get_tuned_recipe("conmlp", "ntxent")
    view = data.View(
        12, None, rotate=(0.5, 1.05, 0.3), quadratic_rotation=True, scale=0.3, warp=0.7, outlier_prob=0.1, mirror=True
    )
    view = replace(view, joint_offset=0.07, shared_center=True, concat_persons=True, relative=True, views=3)
    base = train.Recipe(view, "muon", 0.012, 0.2, "warmup_cosine", 32, 120, 2000, 0.1, 0.2, 0.2, False, True)
    trimmed = replace(view, motion_sampling=0.9, trim_idle=True)
    assert sha == replace(base, view=trimmed, epochs=0, steps=900, length_factor=16, augment_decay=0.5)
    view = replace(
        view, frames=8, concat_persons=False, rotate=(0.3, 3.14, 0.3), warp=0.4, motion_scale=0.4, joint_offset=0.12
    )
    sha = replace(
        base, view=replace(view, motion_sampling=0.8, sorted_features=True), lr=0.006, weight_decay=0.3, mlp_head=True
    )
    assert mlp == replace(sha, batch_size=128, steps=900, dropout=0, normalize_input=True)
    config = resolve_config(method="conmlp", recipe="tuned")
    assert train.TrainingModule(train.make_network(config, 2), config).head.hidden is not None


def test_large_dataset_gets_tokens_and_a_length_that_grows_slowly(uiprmd):
    def get_recipe(num_clips, **options):
        config = train.fill_defaults(train.TrainConfig(recipe="tuned", data=train.DataConfig("ucla"), **options))
        clips = uiprmd.train.select(torch.arange(num_clips) % 500)
        return train.resolve_config(replace(config, data=replace(config.data, layout="uiprmd")), skeleton, clips).recipe

    skeleton = train.SkeletonSpec(22, 3, num_persons=1)
    small, large, few_labels = get_recipe(799), get_recipe(800), get_recipe(800, label_fraction=0.9)
    assert [recipe.view.get_shape(22, 3) for recipe in (small, large)] == [(12, 22, 3), (6, 22, 46)]
    assert few_labels == small
    assert [large.get_num_steps(num_clips) for num_clips in (1000, 27_000)] == [2000, 18_000]


def test_augmentation_decays_and_batch_norm_is_measured_at_its_final_strength(monkeypatch):
    strengths, make_batch = [], data.make_batch

    def record_strength(*args, **options):
        strengths.extend([float(options["strength"])] if "strength" in options else [])
        return make_batch(*args, **options)

    monkeypatch.setattr(data, "make_batch", record_strength)
    run_training(method="conmlp", loss="ce", width=8, overrides=dict(steps=3, frames=2, augment_decay=0.6))
    assert strengths[:4] == pytest.approx([1, 0.8, 0.6, 0.4])


@pytest.mark.parametrize("dataset", ["ntu60", "ntu120", "ucla", "uiprmd", "custom"])
def test_the_papers_recipes_are_the_default_on_their_benchmarks(dataset):
    config = train.TrainConfig(data=train.DataConfig(dataset, paths=[] if dataset == "uiprmd" else ["."]))
    assert train.fill_defaults(config).recipe == ("tuned" if dataset in ("uiprmd", "custom") else "paper")


def test_schedules_give_the_papers_learning_rates():
    sgn, sha, mlp = (train.get_paper_recipe(method, "ce", "ntu60", "xview") for method in ("sgn", "sgn_sha", "conmlp"))
    rates = [train.get_learning_rate(sgn, 100 * epoch, 12000, 100) for epoch in (0, 59, 60, 90, 110)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-5, 1e-6])
    assert train.get_learning_rate(sha, 750, 12000, 100) == pytest.approx(1e-3 * 0.93**7)
    assert train.get_learning_rate(mlp, 2500, 5000, 73) == pytest.approx(5e-4)
    assert train.get_learning_rate(sha, 45, 120, 1) == pytest.approx(1e-3 * 0.93**3)  # an epoch is at least 15 steps
    assert train.get_learning_rate(replace(mlp, schedule="constant"), 4999, 5000, 73) == 1e-3
    warm = [train.get_learning_rate(replace(mlp, schedule="warmup_cosine"), step, 1000, 9) for step in (0, 24, 500)]
    assert warm == pytest.approx([2e-5, 5e-4, 5e-4], rel=0.01)


@pytest.mark.parametrize(
    "optimizer,optimizer_class", [("sgd", torch.optim.SGD), ("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)]
)
def test_the_loop_equals_a_plain_one(uiprmd, monkeypatch, optimizer, optimizer_class):
    """Every clip once an epoch, in a new order; the scheduled rate; the recipe's decay; no gradient left over."""
    recipe = train.Recipe(
        data.View(2, 1, zero_pad=True), optimizer, 0.01, 0.3, "cosine", 200, steps=1, smoothing=0.2, dropout=0
    )
    monkeypatch.setitem(train.METHODS, "conmlp", train.METHODS["conmlp"]._replace(paper=lambda *_: recipe))
    batches, compute_loss = [], train.compute_loss
    monkeypatch.setattr(train, "compute_loss", lambda *a, **k: batches.append(a[-1]) or compute_loss(*a, **k))
    result = run_training(method="conmlp", loss="ce", width=8, seed=3, overrides=dict(epochs=2))
    epochs = torch.stack(batches).view(2, 400)  # 500 clips make two whole batches
    assert [len(epoch.unique()) for epoch in epochs] == [400, 400] and not torch.equal(*epochs)

    torch.manual_seed(3)
    net = conmlp.ConMLP(10, (2, 1, 22, 3), 8, dropout=0)
    plain = optimizer_class(net.parameters(), weight_decay=0.3, **({"momentum": 0.9} if optimizer == "sgd" else {}))
    for step, index in enumerate(batches):
        plain.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * step / 4)) / 2
        logits = net(data.make_batch(uiprmd.train, index, recipe.view))
        F.cross_entropy(logits, uiprmd.train.labels[index], label_smoothing=0.2).backward()
        plain.step()
        net.zero_grad()
    assert_close(result.model.network.state_dict(), net.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("loss", ["ntxent", "supcon"])
def test_a_contrastive_step_compares_two_augmented_views_of_each_clip(uiprmd, loss):
    config = resolve_config(method="conmlp", loss=loss, overrides=dict(temperature=0.3))
    index, seen = torch.tensor([0, 1, 70, 499]), []
    found = train.compute_loss(lambda x: seen.append(x) or x.flatten(1), uiprmd.train, config, "cpu", index)
    (z1, z2), labels = seen[0].flatten(1).chunk(2), uiprmd.train.labels[index].repeat(2)
    assert torch.equal(*(z.view(4, 80, -1).any(dim=2) for z in (z1, z2)))  # of equal length, so of one clip
    assert (z1 != z2).any(dim=1).all()
    expected = (
        compute_eq1_by_loop(z1, z2, 0.3) if loss == "ntxent" else compute_eq2_by_loop(torch.cat([z1, z2]), labels, 0.3)
    )
    assert found.item() == pytest.approx(expected, abs=1e-4)


def test_batchnorm_is_recomputed_after_training(uiprmd):
    network = run_training(overrides=dict(steps=2, frames=6, views=1)).model.network
    x = data.make_batch(uiprmd.train, torch.arange(500), data.View(6, rotate=(0.3,) * 3))
    variance = x.diff(dim=1, prepend=x[:, :1]).flatten(0, 1).flatten(1).var(dim=0)
    assert_close(network.dynamics.velocity_norm.running_var, variance, rtol=0.5, atol=1e-4)  # not near 1


@pytest.mark.parametrize("augmented,examples", [(False, 500), (True, 10_000)])
def test_the_probe_trains_on_each_clip_or_on_twenty_views_of_it(monkeypatch, augmented, examples):
    sizes, fit = {}, train.fit
    monkeypatch.setattr(train, "fit", lambda name, *args: sizes.update({name: len(args[2])}) or fit(name, *args))
    run_training(method="conmlp", recipe="tuned", width=8, overrides=dict(steps=1, frames=2, augment_probe=augmented))
    assert sizes == {"pre-train": 500, "probe": examples, "untrained probe": examples}


def test_the_score_counts_every_clip_once():
    result = train.compute_metrics(torch.eye(3)[[0, 1, 1, 1]], targets=torch.tensor([0, 0, 1, 2]))
    assert result == dict(top1=50, correct=2, total=4, confusion=[[1, 1, 0], [0, 1, 0], [0, 1, 0]])


@pytest.mark.parametrize(
    "options,overrides,min_top1",
    [
        (dict(method="sgn_sha"), dict(steps=50, batch_size=32, frames=4, views=1), 85),
        (dict(method="sgn"), dict(steps=40, batch_size=24, frames=3, views=1), 70),
        (dict(method="conmlp", loss="ce"), dict(steps=60, batch_size=64, lr=0.01), 70),
        (dict(method="conmlp", loss="supcon"), dict(steps=40, batch_size=64), 85),
        (dict(method="conmlp", recipe="tuned", width=64), dict(steps=100, batch_size=64, augment_probe=False), 85),
    ],
)
def test_each_method_learns(options, overrides, min_top1):
    result = run_training(overrides=overrides, **options).metrics
    first, *_, last = np.array_split(result["curves"]["train"], 5)
    assert result["top1"] >= min_top1  # chance is 10%
    assert last.mean() < 0.95 * first.mean()
    assert (result["train_clips"], result["total"], np.sum(result["confusion"])) == (500, 500, 500)
    assert np.trace(result["confusion"]) == result["correct"]
    assert result["official_split"]
    assert not result.get("collapsed")


def test_pretraining_outperforms_untrained_encoder():
    """With one label a class, the features decide. The control has the same probe, and a learning rate near zero."""
    options = dict(method="conmlp", recipe="tuned", width=64, label_fraction=0.001)
    overrides = dict(batch_size=64, augment_probe=False)
    trained = run_training(overrides=overrides | dict(steps=150), **options).metrics
    control = run_training(overrides=overrides | dict(steps=1, lr=1e-12), **options).metrics
    assert trained["top1_knn"] > control["top1_knn"] + 8
    assert trained["top1"] > trained["top1_untrained"] + 5
    assert control["top1_untrained"] == trained["top1_untrained"] > 20  # chance is 10%


def run_cli(flags):
    train.run_command(train.parse_args([*flags.split(), "--device", "cpu"]))


def test_ntu_command_trains_from_the_downloaded_zip(capsys):
    with pytest.raises(data.DataError, match=r"(?s)downloads.*s001_to_s017\.zip from https"):
        run_cli("--method sgn_sha --dataset ntu60 --split xview")
    os.mkdir("downloads")
    with zipfile.ZipFile("downloads/nturgbd_skeletons_s001_to_s017.zip", "w") as archive:
        for camera, action in itertools.product((1, 2, 3), (1, 2, 55)):
            bodies = [make_body_track(range(15), camera * action + m, 1 - m) for m in range(1 + (action > 49))]
            archive.writestr(f"ntu/S001C{camera:03}P001R001A{action:03}.skeleton", format_ntu_skeleton(*bodies))
        archive.writestr("ntu/S001C002P002R001A001.skeleton", format_ntu_skeleton(A)[:999])
        archive.writestr("ntu/S001C002P005R002A008.skeleton", format_ntu_skeleton(A))  # on the official missing list
        archive.writestr("ntu/S018C002P008R001A061.skeleton", format_ntu_skeleton(A))  # NTU120's
    run_cli("--method sgn_sha --dataset ntu60 --split xview --epochs 2")
    result, printed = json.loads(Path("runs/sgn_sha-ce-ntu60-xview-1/result.json").read_text()), capsys.readouterr().out
    assert [result[key] for key in ("train_clips", "total", "params", "official_split")] == [6, 3, 324_904, False]
    assert "NOT the official split" in printed
    assert "S001C002P002R001A001.skeleton: truncated" in printed
    assert os.listdir("downloads") == ["nturgbd_skeletons_s001_to_s017.zip"]


@pytest.mark.parametrize(
    "method,ours,reported",
    [("conmlp", "23,236,608", "23.24"), ("resnet50", "23,671,424", "655.32"), ("sgn", "691,048", "0.69")],
)
def test_flop_table_prints_our_count_beside_the_papers(capsys, method, ours, reported):
    run_cli(f"--flops --dataset ntu60 --method {method}")
    printed = capsys.readouterr().out
    assert ours in printed
    assert reported in printed
