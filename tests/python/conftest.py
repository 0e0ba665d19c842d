import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

import onepass
from support import missing_cuda

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores.


def pytest_addoption(parser):
    parser.addoption(
        "--real-inputs",
        type=Path,
        default=os.environ.get("ONEPASS_REAL_INPUTS"),
        help="a file from `python -m bench.capture`, used instead of downloading the model",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and missing_cuda():
        pytest.skip(missing_cuda())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], scope="session")
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def flash_attention_3(monkeypatch):
    """A stand-in that takes FlashAttention-3's arguments, and holds the metadata to the call."""

    def get_scheduler_metadata(*sizes, qkv_dtype, headdim_v, cu_seqlens_q, page_size, **mask):
        return sizes[:6], qkv_dtype, headdim_v, cu_seqlens_q is None, page_size, mask

    def with_kvcache(q, k, v, cache_seqlens, scheduler_metadata, window_size, **options):
        (batch, pages), (_, page, kv_heads, dim) = options["page_table"].shape, k.shape
        sizes = (batch, options["max_seqlen_q"] or q.shape[1], pages * page, q.shape[-2])
        mask = {"causal": options["causal"], "window_size": window_size}
        described = ((*sizes, kv_heads, dim), q.dtype, v.shape[-1], q.ndim == 4, page, mask)
        assert scheduler_metadata == described
        return onepass.attention(q, k, v, seqused_k=cache_seqlens, **options)

    module = SimpleNamespace(
        get_scheduler_metadata=get_scheduler_metadata, flash_attn_with_kvcache=with_kvcache
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)
