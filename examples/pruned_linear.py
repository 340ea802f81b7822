"""Prunes a linear layer block by block, trains it for a few steps, and checks it against a masked dense layer.

Without a GPU, run it with TRITON_INTERPRET=1.
"""

import torch
from torch import nn

from tiletune.kernels.blocksparse import from_dense, matmul, to_dense

BLOCK = 16


class PrunedLinear(nn.Module):
    """Keeps the weight's largest blocks. Only those are stored, multiplied and trained."""

    def __init__(self, linear: nn.Linear, density: float) -> None:
        super().__init__()
        weight = linear.weight.detach()[None, None]
        sizes = nn.functional.avg_pool2d(weight.abs(), BLOCK)[0]
        self.layout = sizes > sizes.quantile(1 - density)
        self.blocks = nn.Parameter(from_dense(weight, self.layout, BLOCK))
        self.bias = nn.Parameter(linear.bias.detach().clone())
        self.product = matmul(self.layout, BLOCK, "dds", weight.device, trans_b=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.product(x[None, None], self.blocks)[0, 0] + self.bias


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dense, x = nn.Linear(96, 64, device=device), torch.randn(50, 96, device=device)
    pruned, target = PrunedLinear(dense, density=0.25), dense(x).detach()
    mask = to_dense(torch.ones_like(pruned.blocks), pruned.layout)[0, 0]
    optimizer = torch.optim.SGD([*pruned.parameters(), *dense.parameters()], lr=5.0)
    for step in range(5):
        loss = nn.functional.mse_loss(pruned(x), target)
        dense_loss = nn.functional.mse_loss(nn.functional.linear(x, dense.weight * mask, dense.bias), target)
        torch.testing.assert_close(loss, dense_loss)
        optimizer.zero_grad()
        (loss + dense_loss).backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")
    torch.testing.assert_close(to_dense(pruned.blocks, pruned.layout)[0, 0], dense.weight * mask)
    print("The pruned layer matches the masked dense one.")


if __name__ == "__main__":
    main()
