"""The CPU benchmark's contenders do the same work, or it stops."""

import pytest
import torch

from bench import cpu


@pytest.fixture(autouse=True)
def _few_copies(monkeypatch):
    monkeypatch.setattr(cpu, "COLD_BYTES", 1 << 20)


@pytest.mark.parametrize("phase", ["prefill", "training", "decode"])
def test_contenders_agree(phase):
    runs = cpu.contenders(cpu.Row(phase, "float32", keys=40, dim=32), ggml=None)
    torch.testing.assert_close(runs["onepass"]().flatten(), runs["pytorch"]().flatten())


def test_a_wrong_contender_is_not_timed(monkeypatch):
    monkeypatch.setattr(cpu, "scaled_dot_product_attention", lambda q, *_, **__: q)
    with pytest.raises(RuntimeError, match="pytorch and onepass differ"):
        cpu.measure(cpu.Row("prefill", "float32", keys=40, dim=32), ggml=None, rounds=1)
