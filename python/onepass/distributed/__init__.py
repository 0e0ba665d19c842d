"""Exact attention over a sequence that is sharded across a `torch.distributed` group."""

from onepass.distributed._attention import attention
from onepass.distributed._decode import decode
from onepass.distributed._sharding import shard, unshard

__all__ = ["attention", "decode", "shard", "unshard"]
