"""Trains a small transformer twice from the same start: with onepass, and with plain attention.

The task is to repeat a string of random symbols, which only attention can do.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import onepass

SYMBOLS, STRING, BATCH = 16, 24, 16
WIDTH, HEADS, KV_HEADS, HEAD_DIM, LAYERS = 64, 2, 1, 64, 2

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def onepass_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = onepass.attention(q, k, v, causal=True)
    return out


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * HEAD_DIM**-0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(future, -torch.inf).softmax(-1), v)


class Block(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        )
        self.mix = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=2)
        x = x + self.mix(self.attention(q, k, v).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class Transformer(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.positions = nn.Parameter(torch.randn(2 * STRING, WIDTH))
        self.blocks = nn.Sequential(*(Block(attention) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, text: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.symbols(text) + self.positions))
        return logits


def train(attention: Attention, device: str, steps: int) -> list[float]:
    """The loss at each step."""
    torch.manual_seed(0)
    model = Transformer(attention).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for strings in torch.randint(SYMBOLS, (steps, BATCH, STRING)).to(device):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            predictions = model(strings.repeat(1, 2))[:, STRING - 1 : -1]
            loss = cross_entropy(predictions.flatten(0, 1), strings.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()

    ours = train(onepass_attention, arguments.device, arguments.steps)
    plain = train(plain_attention, arguments.device, arguments.steps)
    print("step  onepass    plain")
    for step in range(0, arguments.steps, 5):
        print(f"{step:4}  {ours[step]:7.4f}  {plain[step]:7.4f}")


if __name__ == "__main__":
    main()
