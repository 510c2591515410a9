"""support/training/muon.py."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support.training.muon import Muon, orthogonalize


@pytest.mark.parametrize("shape", [(64, 64), (64, 200), (200, 64)])
def test_orthogonalize_keeps_singular_vectors_and_equalizes_singular_values(shape):
    u, _, v = torch.linalg.svd(torch.randn(2, *shape), full_matrices=False)
    singular_values = torch.logspace(0, -1.5, 64) * torch.tensor([[1e-3], [50]])
    actual = u.mT @ orthogonalize(u * singular_values[:, None] @ v) @ v.mT
    diagonal = actual.diagonal(dim1=1, dim2=2)
    assert_close(actual, diagonal.diag_embed(), atol=1e-3, rtol=0)
    assert 0.65 < diagonal.min() <= diagonal.max() < 1.25


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rank", [1, 8])
def test_orthogonalize_is_bounded_on_a_wide_matrix_of_low_rank(rank, dtype):
    """Rounding makes its Gram matrix indefinite, and a negative eigenvalue grows in every step."""
    x = torch.randn(2, 64, rank) @ torch.randn(2, rank, 300)
    largest_singular_values = torch.linalg.matrix_norm(orthogonalize(x.to(dtype)).float(), 2)
    assert 0.65 < largest_singular_values.min() <= largest_singular_values.max() < 1.3


@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)])
def test_muon_equals_torchs_on_hidden_matrices_and_adamw_on_the_rest(lr):
    sizes = dict(thin=(3, 64), a=(64, 96), b=(96, 64), c=(64, 96), classifier=(96, 64), unused=(64, 64))
    ours = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})
    theirs, initial = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    hidden, options = [theirs[name].weight for name in "abc"], dict(lr=0.01, weight_decay=2.0)
    optimizers = [
        Muon(ours.named_parameters(), lr=lr, weight_decay=2.0),
        torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW([p for p in theirs.parameters() if all(p is not q for q in hidden)], **options),
    ]
    for _ in range(3):
        for (name, p), q in zip(ours.named_parameters(), theirs.parameters(), strict=True):
            if "unused" not in name:
                p.grad = torch.randn_like(p)
                q.grad = p.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for name, p in ours.state_dict().items():
        expected = theirs.state_dict()[name]
        assert (p - expected).norm() <= 0.05 * (expected - initial[name]).norm(), name  # torch's rounds to bfloat16


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolution_gets_the_update_of_its_flattened_matrix(memory_format):
    conv, linear = nn.Conv2d(8, 64, 3, bias=False).to(memory_format=memory_format), nn.Linear(72, 64, bias=False)
    linear.weight.data = conv.weight.data.reshape(64, 72).clone()
    conv.weight.grad = torch.randn_like(conv.weight)
    linear.weight.grad = conv.weight.grad.reshape(64, 72).clone()
    for layer in (conv, linear):
        Muon(layer.named_parameters(), lr=0.1).step()
    assert_close(conv.weight.reshape(64, 72), linear.weight)


def test_muon_says_when_it_has_no_matrix_to_update(capsys):
    Muon(nn.Linear(8, 8).named_parameters(), lr=0.1)
    assert "every parameter with AdamW" in capsys.readouterr().out
