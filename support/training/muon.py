"""Muon (Jordan et al., 2024), the tuned recipe's optimizer. It needs about a third of AdamW's steps here.

A weight matrix's gradient is dominated by a few directions, and a step along it hardly moves the rest. Muon
sets all the singular values of the update to about 1, so that every direction learns at the same rate.

torch.optim.Muon takes matrices only, and always computes in bfloat16, which most laptops' CPUs have to emulate.
This file imports nothing from the project, so it can be copied.

    optimizer = Muon(model.named_parameters(), lr=0.012, weight_decay=0.2)
"""

from collections.abc import Iterable
from itertools import groupby

import torch
from torch import Tensor, nn


def orthogonalize(x: Tensor) -> Tensor:
    """Matrices (n, rows, columns): U S V^T -> about U V^T, by five Newton-Schulz steps on the singular values."""
    if x.shape[1] > x.shape[2]:  # x x^T should be the smaller square
        return orthogonalize(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)  # now no singular value is above 1
    # Each step multiplies x from the left. For a wide x it is cheaper to accumulate that small square factor y,
    # and multiply x by it once. This squares the condition number, which bfloat16 does not tolerate.
    is_wide = x.shape[2] > 2 * x.shape[1] and x.dtype != torch.bfloat16
    y = torch.eye(x.shape[1], dtype=x.dtype, device=x.device).expand(len(x), -1, -1) if is_wide else x
    initial_gram = x @ x.mT if is_wide else None
    for _ in range(5):
        # s -> 3.4445 s - 4.775 s^3 + 2.0315 s^5: small values more than triple, and the rest stay near 1.
        gram = y @ y.mT if initial_gram is None else y @ initial_gram @ y.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        y = torch.baddbmm(y, polynomial, y, beta=3.4445)
    return y @ x if is_wide else y


def get_matrix_shape(weight: Tensor) -> tuple[int, int]:
    """A convolution's weight (out, in, *kernel) counts as the matrix (out, in x kernel)."""
    return weight.shape[:1].numel(), weight.shape[1:].numel()


class Muon(torch.optim.AdamW):
    """Muon for hidden matrices and convolutions of at least 64 x 64; AdamW for the rest, and for the classifier."""

    def __init__(
        self, named_parameters: Iterable[tuple[str, nn.Parameter]], lr: float | Tensor, weight_decay: float = 0.0
    ) -> None:
        parameters = dict(named_parameters)
        super().__init__(parameters.values(), lr=lr, weight_decay=weight_decay, fused=True)
        hidden = [p for name, p in parameters.items() if "classifier" not in name and min(get_matrix_shape(p)) >= 64]
        if not hidden:
            print("note: no hidden weight matrix is 64 x 64 or larger, so Muon updates every parameter with AdamW")
        self.matrices = sorted(hidden, key=get_matrix_shape)
        self.momentum = 0.95
        self.dtype = torch.float32  # of the orthogonalization. bfloat16 is accurate enough

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        lr, weight_decay = torch.as_tensor(self.param_groups[0]["lr"]), self.param_groups[0]["weight_decay"]
        # Matrices of one shape are stacked, and share each product.
        for shape, group in groupby((p for p in self.matrices if p.grad is not None), key=get_matrix_shape):
            weights, nesterov_updates = list(group), []
            for p in weights:
                assert p.grad is not None
                if not self.state[p]:  # AdamW's load_state_dict() expects a step
                    self.state[p].update(step=torch.zeros(()), momentum_buffer=torch.zeros_like(p))
                momentum_buffer = self.state[p]["momentum_buffer"].lerp_(p.grad, 1 - self.momentum)
                nesterov_updates.append(p.grad.lerp(momentum_buffer, self.momentum).reshape(shape))
                p.grad = None  # so that AdamW skips it
            updates = orthogonalize(torch.stack(nesterov_updates).to(self.dtype)).float()
            # Scaled to the size of AdamW's usual update, so that one learning rate serves both (Liu et al., 2025).
            updates *= 0.2 * max(shape) ** 0.5
            for p, update in zip(weights, updates, strict=True):
                p.addcmul_(update.reshape(p.shape).add_(p, alpha=weight_decay), lr, value=-1)
        super().step()
