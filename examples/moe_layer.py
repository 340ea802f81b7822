"""A mixture-of-experts layer from tiletune's routing and SwiGLU, checked against plain PyTorch.

Without a GPU, run it with TRITON_INTERPRET=1.
"""

import torch
from torch import nn

from tiletune.kernels.routing import routing
from tiletune.kernels.swiglu import PrecisionConfig, swiglu

ALPHA, LIMIT = 1.702, 7.0


class MixtureOfExperts(nn.Module):
    def __init__(self, features: int, hidden: int, experts: int, k: int) -> None:
        super().__init__()
        self.k, self.router = k, nn.Linear(features, experts)
        self.up = nn.Parameter(torch.randn(experts, features, 2 * hidden) * features**-0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, features) * hidden**-0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        data, gather, scatter = routing(self.router(x), self.k)
        # A grouped matmul kernel would read `data.expt_data` on the GPU, and spare this wait for the counts.
        counts = data.expt_hist.tolist()
        by_expert = x[gather.src_indx // self.k]
        hidden = swiglu(grouped_matmul(by_expert, self.up, counts), ALPHA, PrecisionConfig(LIMIT), data)
        weighted = grouped_matmul(hidden, self.down, counts) * data.gate_scal[:, None]
        return weighted[scatter.src_indx].unflatten(0, (-1, self.k)).sum(dim=1)

    def forward_plainly(self, x: torch.Tensor) -> torch.Tensor:
        """Runs every expert on every token."""
        logits, ids = self.router(x).topk(self.k)
        both = torch.einsum("tf,efh->teh", x, self.up)
        gate, linear = both[..., 0::2].clamp(max=LIMIT), both[..., 1::2].clamp(-LIMIT, LIMIT)
        outputs = torch.einsum("teh,ehf->tef", gate * torch.sigmoid(ALPHA * gate) * (linear + 1), self.down)
        return (outputs.take_along_dim(ids[..., None], dim=1) * logits.softmax(dim=1)[..., None]).sum(dim=1)


def grouped_matmul(rows: torch.Tensor, weights: torch.Tensor, counts: list[int]) -> torch.Tensor:
    return torch.cat([part @ weight for part, weight in zip(rows.split(counts), weights, strict=True)])


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    layer = MixtureOfExperts(features=64, hidden=48, experts=12, k=3).to(device)
    x = torch.randn(50, 64, device=device, requires_grad=True)

    ours, plain = layer(x), layer.forward_plainly(x)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-5)
    gradients = [torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]) for y in (ours, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    print(f"The output and {len(gradients[0])} gradients match plain PyTorch on {device}.")


if __name__ == "__main__":
    main()
