"""support/speed.py: the fast paths equal the plain code, and an edit to a model still runs."""

import contextlib
import copy
import pickle
import platform
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from utils import ROOT, make_noise, make_synthetic_data, run_training

import conmlp
import data
import sgn_sha
import train
from support import speed


def randomize_weights(network):
    network = network.double()
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return network


@pytest.mark.parametrize(
    "make_network,shape,fast_layer",
    [
        (lambda: sgn_sha.SGN(3, 5, frames=4), (4, 5, 3), speed.ConvBackedLinear),
        (lambda: sgn_sha.SGNSHA(3, 5, heads=2, frames=4), (4, 5, 3), speed.ConvBackedLinear),
        (lambda: conmlp.ConMLP(3, (31, 2, 5, 3), width=16), (31, 2, 5, 3), speed.PaddingSkippingLinear),
    ],
)
def test_fast_paths_give_the_plain_outputs_and_gradients(make_network, shape, fast_layer):
    plain, x = randomize_weights(make_network()), torch.randn(6, *shape).double()
    fast = copy.deepcopy(plain)
    speed.accelerate(fast)
    assert fast_layer in map(type, fast.modules())
    if shape[0] == 31:
        x[0], x[1, 2:], x[2, 9:], x[3, 4:20], x[4], x[:, 28:] = 0, 0, 0, 0, -x[4].abs(), 0
    outputs = []
    for network in (plain, fast):
        torch.manual_seed(0)
        logits = network(x)
        outputs.append([logits, *torch.autograd.grad(logits.square().sum(), list(network.parameters()))])
    assert_close(*outputs)


def attend_uniformly(self, x):
    weights = x.new_full((*x.shape[:3], x.shape[2]), 1 / x.shape[2])
    return weights @ x, weights


EDITS = {
    "uniform attention": lambda patch, net: patch.setattr(sgn_sha.Attention, "forward", attend_uniformly),
    "no residual": lambda patch, net: patch.setattr(sgn_sha.ResidualFC, "forward", lambda self, x, skip: self.fc(x)),
    "activation": lambda patch, net: setattr(net.residual_fc2, "act", nn.Tanh()),
    "layer": lambda patch, net: setattr(net.heads[0], "key", nn.Identity()),
    "no bias": lambda patch, net: setattr(net.heads[0].query, "bias", None),
    "hook": lambda patch, net: net.residual_fc2.fc.register_forward_hook(lambda _, inputs, output: -output),
}


@pytest.mark.parametrize("name", EDITS)
def test_edit_to_accelerated_network_runs_as_written(monkeypatch, name):
    plain, x = randomize_weights(sgn_sha.SGNSHA(3, 5, frames=4)).eval(), torch.randn(6, 4, 5, 3).double()
    fast = copy.deepcopy(plain)
    speed.accelerate(fast)
    unedited = fast(x)
    for network in (plain, fast):
        EDITS[name](monkeypatch, network)
    assert_close(fast(x), plain(x))
    assert not torch.allclose(fast(x), unedited)


@pytest.mark.parametrize("layer", [sgn_sha.Attention, sgn_sha.ResidualFC, sgn_sha.EmbeddingMLP])
def test_training_reaches_each_layers_forward(monkeypatch, layer):
    def forward(self, *inputs):
        if self.training:
            raise SystemError
        return original(self, *inputs)

    original = layer.forward
    monkeypatch.setattr(layer, "forward", forward)
    with pytest.raises(SystemError):
        run_training(data=make_synthetic_data(), overrides=dict(steps=1))


def test_loaded_network_can_be_pickled(trained):
    network, x = train.load_model(trained[0] / "run").network, torch.randn(2, 12, 11, 2)
    assert_close(pickle.loads(pickle.dumps(network))(x), network(x))


@pytest.mark.parametrize("method,loss", [("sgn_sha", "ce"), ("sgn", "supcon"), ("conmlp", "ntxent")])
@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_step_never_reads_a_value_back(monkeypatch, method, loss, recipe):
    """On a GPU that would stall the queue. Meta tensors have no values to read."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it has no meta version
    config = train.resolve_benchmark_config(train.TrainConfig(method, loss, recipe, train.DataConfig("ntu60")))
    with torch.device("meta"):
        module = train.TrainingModule(train.make_network(config, 10), config)
    clips = data.make_clips([make_noise(9, 2, 25, 3)], 25, 3).to("meta")
    train.compute_loss(module, clips, config, "meta", torch.zeros(8, dtype=torch.long, device="meta")).backward()
    assert all(p.grad.is_meta for name, p in module.named_parameters() if loss == "ce" or "classifier" not in name)


def test_precision_changes_the_losses_and_plain_does_not():
    def get_losses(**runtime):
        config = train.TrainConfig(
            data=make_synthetic_data(), overrides=dict(steps=2, frames=3), runtime=train.RuntimeConfig("cpu", **runtime)
        )
        return train.train(config).metrics["curves"]["train"]

    low, high = get_losses(precision="bf16"), get_losses(precision="fp32")
    assert low != high
    assert low == pytest.approx(high, abs=0.3)
    assert get_losses(precision="fp32", disable_fast_paths=True) == pytest.approx(high, abs=2e-3)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other rules")
def test_predictions_from_python_reuse_their_memory():
    run_training("run", data=make_synthetic_data(22), recipe="paper", overrides=dict(steps=1))
    program = f"""
import resource, sys, numpy
sys.path.insert(0, {str(ROOT)!r})
import train
model, clip, faults = train.load_model("run"), numpy.random.default_rng(0).random((70, 22, 2)), []
for _ in range(40):
    model.predict(clip)
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
print(faults[-1] - faults[19])
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 4000  # otherwise it is about 30,000
