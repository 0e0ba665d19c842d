"""A server's steps, in the buffers that vLLM keeps for its CUDA graphs, and their results."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from bench.reference import Expected, plain_attention

HEADS, KV_HEADS, DIM, PAGE = 8, 2, 64, 16
REQUESTS, TOKENS, PAGES_OF_A_REQUEST = 4, 600, 48
PAGES = 1 + REQUESTS * PAGES_OF_A_REQUEST  # vLLM gives page 0 to no request.
SHARED = 528
SCALE = 0.2
FLOAT8_SCALES = {"q": [0.25, 0.5], "k": [0.5, 2.0], "v": [3.0, 0.125]}

# Each step's new tokens, by request. Requests 1 and 2 find request 0's prompt in the prefix cache.
STEPS = [
    {0: 550, 3: 37},
    {0: 1, 1: 20, 3: 70},
    {0: 1, 3: 1, 1: 1, 2: 5},
    {2: 1, 1: 1, 0: 1},
    {0: 3, 1: 3, 2: 3, 3: 3},
]


def layer_options(device):
    """Arguments of vLLM's `Attention`. The first two layers share plans."""
    sinks = torch.linspace(-2, 6, HEADS, dtype=torch.bfloat16, device=device)
    slopes = [2.0**-head for head in range(1, HEADS + 1)]
    return [
        {"sinks": sinks},
        {"logits_soft_cap": 4.0, "alibi_slopes": slopes},
        {"sliding_window": 100, "sinks": sinks},
    ]


@dataclass
class Batch:
    requests: int
    tokens: int
    longest_query: int


class Traffic:
    """Every layer gets the same q, k and v, which are slices of one projection."""

    def __init__(self, device, float8):
        self.device, self.float8 = device, float8
        self.query_start_loc = torch.zeros(REQUESTS + 1, dtype=torch.int32, device=device)
        self.seq_lens = torch.zeros(REQUESTS, dtype=torch.int32, device=device)
        self.block_table = self.seq_lens.new_zeros(REQUESTS, PAGES_OF_A_REQUEST)
        self.slot_mapping = torch.full((TOKENS,), -1, device=device)
        self.projection = torch.zeros(
            TOKENS, HEADS + 2 * KV_HEADS, DIM, dtype=torch.bfloat16, device=device
        )
        self.q, self.k, self.v = self.projection.split([HEADS, KV_HEADS, KV_HEADS], 1)

        capacity = PAGES_OF_A_REQUEST * PAGE
        self._texts = torch.randn(REQUESTS, capacity, *self.projection.shape[1:]).bfloat16()
        self._pages = 1 + torch.randperm(PAGES - 1).view(REQUESTS, -1)
        self._texts[1:3, :SHARED] = self._texts[0, :SHARED]
        self._pages[1:3, : SHARED // PAGE] = self._pages[0, : SHARED // PAGE]
        self._spans = []

    def scales(self, name):
        return torch.tensor(FLOAT8_SCALES[name], dtype=torch.float32, device=self.device)

    def rounded(self, name, x):
        """`x` in float8, and the scale of each of its heads."""
        scales = self.scales(name).to(x.device).repeat_interleave(x.shape[1] // KV_HEADS)[:, None]
        return (x / scales).to(torch.float8_e4m3fn), scales

    def steps(self):
        """Fills the buffers for each step in turn, padded as for the largest graph."""
        lengths = [0, SHARED, SHARED, 0]
        for step in STEPS:
            self._spans = [(r, lengths[r], lengths[r] + new) for r, new in step.items()]
            count, tokens = len(step), sum(step.values())
            padding = REQUESTS - count
            self.query_start_loc.copy_(
                torch.tensor([0, *accumulate(step.values())] + [tokens] * padding)
            )
            self.seq_lens.copy_(torch.tensor([end for *_, end in self._spans] + [0] * padding))
            self.block_table.zero_()[:count] = self._pages[list(step)]
            slots = (self._pages[..., None] * PAGE + torch.arange(PAGE)).flatten(1)
            self.slot_mapping.fill_(-1)[:tokens] = self._new_rows(slots)
            self.projection.fill_(torch.nan)[:tokens] = self._new_rows(self._texts)
            for request, new in step.items():
                lengths[request] += new
            yield Batch(count, tokens, max(step.values()))

    def _new_rows(self, by_request):
        return torch.cat([by_request[request, begin:end] for request, begin, end in self._spans])

    def assert_right(self, out, sliding_window=None, logits_soft_cap=None, **by_head):
        options = {name: torch.as_tensor(x).cpu() for name, x in by_head.items()}
        options |= {"causal": True, "scale": SCALE, "softcap": logits_soft_cap}
        options["window"] = sliding_window and (sliding_window - 1, 0)
        rows = out.cpu().view(-1, HEADS, DIM)
        for request, begin, end in self._spans:
            ours, rows = rows[: end - begin], rows[end - begin :]
            q, k, v = self._texts[request, :end].split([HEADS, KV_HEADS, KV_HEADS], 1)
            inputs = [q[begin:], k, v]
            if self.float8:
                inputs = [x.float() * scales for x, scales in map(self.rounded, "qkv", inputs)]
            exact, plain = (
                plain_attention(*(x.to(dtype) for x in inputs), **options)[0]
                for dtype in (torch.float64, torch.bfloat16)
            )
            if self.float8:  # The kernel may round its weights to float8 too.
                assert (ours - exact).norm() <= 2**-4 * exact.norm(), f"request {request}"
            else:
                fault = Expected.of(exact, plain).fault(ours)
                assert fault is None, f"request {request}: {fault}"
