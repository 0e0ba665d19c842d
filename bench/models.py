"""Tokens a second of small Transformers models, beside SDPA: `python -m bench.models`.

The weights are random. Before it is timed, each model's logits must be as near to float32's as
those of eager attention are.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import onepass.transformers
from bench.devices import add_device_option

# Each family's peer is SDPA where that computes the same: it has no sinks and no softcap.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("sdpa", {"head_dim": 128}),
    "gemma3_text": ("sdpa", {"head_dim": 256, "sliding_window": 512, "sliding_window_pattern": 2}),
    "gpt_oss": (
        "eager",
        {"head_dim": 64, "sliding_window": 128, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
}
BATCH, NEW_TOKENS, CHECKED_TOKENS = 8, 16, 600


def _model(family: str, layers: int, width: int) -> Any:
    config = transformers.AutoConfig.for_model(
        family, vocab_size=1024, hidden_size=width, intermediate_size=2 * width,
        num_hidden_layers=layers, num_attention_heads=max(width // 128, 4), num_key_value_heads=2,
        pad_token_id=0, bos_token_id=None, eos_token_id=None, **FAMILIES[family][1],
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _with_attention(model: Any, name: str) -> Any:
    other = copy.deepcopy(model)
    other.set_attn_implementation(name)
    return other


def _check(model: Any, tokens: Tensor, mask: Tensor) -> None:
    eager, ours = (_with_attention(model, name) for name in ("eager", "onepass"))
    plain, result = (x(tokens, mask).logits[mask.bool()].float() for x in (eager, ours))
    exact = eager.float()(tokens, mask).logits[mask.bool()]
    if not (result - exact).norm() <= 2 * (plain - exact).norm():
        raise SystemExit(f"{model.config.model_type}: wrong logits")


def _seconds(work: Callable[[], Tensor]) -> float:
    began = time.perf_counter()
    work().flatten()[0].item()
    return time.perf_counter() - began


def _rates(model: Any, tokens: Tensor, mask: Tensor) -> tuple[float, float]:
    """Of the prompts, and then of the tokens that follow them."""
    cache = transformers.DynamicCache(config=model.config)
    run = partial(model, past_key_values=cache, logits_to_keep=1)
    longer = torch.cat([mask, mask.new_ones(len(mask), NEW_TOKENS)], 1)

    def decode() -> Tensor:
        token = tokens[:, -1:]
        for length in range(tokens.shape[1], longer.shape[1]):
            token = run(token, longer[:, : length + 1]).logits.argmax(-1)
        return token

    prefill = int(mask.sum()) / _seconds(lambda: run(tokens, mask).logits)
    return prefill, len(tokens) * NEW_TOKENS / _seconds(decode)


@torch.inference_mode()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    add_device_option(parser, cpu_sizes="--tokens 64 --width 64")
    sizes = {"tokens": 2048, "layers": 4, "width": 1024, "rounds": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    given = parser.parse_args(arguments)
    if min(getattr(given, name) for name in sizes) < 1:
        parser.error("every size must be at least 1")

    onepass.transformers.register()
    torch.manual_seed(0)
    tokens = torch.randint(1, 1024, (BATCH, given.tokens), device=given.device)
    padding = torch.arange(BATCH)[:, None] * given.tokens // (2 * BATCH)
    padded = (torch.arange(given.tokens) >= padding).to(tokens)
    for family, (peer, _) in FAMILIES.items():
        with torch.device(given.device):
            model = _model(family, given.layers, given.width)
        checked = given.tokens // 4 + CHECKED_TOKENS
        _check(model, tokens[::4, :checked], padded[::4, :checked])
        models = [_with_attention(model, name) for name in ("onepass", peer)]
        for batch, mask in (("unpadded", torch.ones_like(padded)), ("left-padded", padded)):
            # The first round compiles kernels, and lets cuDNN plan for every length.
            _, *rounds = (
                [rate for x in models for rate in _rates(x, tokens, mask)]
                for _ in range(1 + given.rounds)
            )
            rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
            for phase, ours, theirs in zip(("prefill", "decode"), rates, rates[2:], strict=False):
                print(
                    f"{family}, {batch}, {phase}: {ours:.0f} tokens/s, {peer} {theirs:.0f}, "
                    f"ratio {ours / theirs:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
