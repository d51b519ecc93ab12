"""The Muon optimiser: momentum, with each matrix's update made nearly orthogonal.

PyTorch's own computes in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's: it lifts small singular values fastest.
_ITERATIONS = 4


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]  # It takes no closure.
        for group in self.param_groups:
            for matrix in group["params"]:
                velocity = self.state[matrix].setdefault("velocity", torch.zeros_like(matrix))
                velocity.lerp_(matrix.grad, 1 - _MOMENTUM)
                matrix.sub_(orthogonalise(matrix.grad.lerp(velocity, _MOMENTUM)), alpha=group["lr"])


def orthogonalise(matrix: Tensor) -> Tensor:
    """Keep the singular vectors and bring the singular values near 1, by Newton-Schulz."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = _QUINTIC
    x: Tensor = matrix / (matrix.norm() + 1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
