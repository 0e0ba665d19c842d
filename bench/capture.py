"""Q, K and V from every layer of a pretrained model. `python -m bench.capture FILE` saves them."""

import argparse
import pydoc_data.topics
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from bench.inputs import Inputs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 2048


def real_text() -> str:
    """Chapters of the language reference, which every Python carries."""
    topics = pydoc_data.topics.topics
    return "\n".join(topics[name] for name in ("objects", "execmodel", "types"))


def capture(model_name: str = MODEL, tokens: int = TOKENS, one_group: bool = False) -> list[Inputs]:
    """Each layer's inputs to attention, after rotary, as bfloat16 (1, tokens, heads, dim).

    `one_group` keeps one KV head of each layer, a different one in turn, with its query heads.
    """
    import transformers  # Loading a saved capture does not need it.

    layers: list[Inputs] = []

    def record(module: object, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        kept = [q, k, v]
        if one_group:
            kv_heads = k.shape[1]
            kept = [x.chunk(kv_heads, dim=1)[len(layers) % kv_heads] for x in kept]
        layers.append(Inputs(*(x.transpose(1, 2).bfloat16().contiguous() for x in kept)))
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, *args, **kwargs)

    transformers.AttentionInterface.register("record", record)
    model = transformers.AutoModel.from_pretrained(
        model_name, attn_implementation="record", dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    limit = min(tokens, model.config.max_position_embeddings)
    text = tokenizer(real_text(), return_tensors="pt", truncation=True, max_length=limit)
    with torch.no_grad():
        model(text.input_ids, use_cache=False)
    return layers


def save(layers: list[Inputs], path: Path) -> None:
    """Saves q, k and v, each as (layers, tokens, heads, dim)."""
    save_file({name: torch.cat([getattr(each, name) for each in layers]) for name in "qkv"}, path)


def load(path: Path) -> list[Inputs]:
    tensors = load_file(path)
    return [Inputs(*qkv) for qkv in zip(*(tensors[name].split(1) for name in "qkv"), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.capture", description=__doc__)
    parser.add_argument("file", type=Path, help="the .safetensors file to write")
    parser.add_argument("--model", default=MODEL, help="a causal model's name or folder")
    parser.add_argument("--tokens", type=int, default=TOKENS)
    parser.add_argument("--one-group", action="store_true", help="keep one KV head of each layer")
    arguments = parser.parse_args()
    save(capture(arguments.model, arguments.tokens, arguments.one_group), arguments.file)


if __name__ == "__main__":
    main()
