"""Q, K and V from every layer of a pretrained model meet the accuracy rule."""

import pytest
import torch

from bench import capture
from support import check_call


@pytest.fixture(scope="session")
def layers(request):
    if path := request.config.getoption("--real-inputs"):
        return capture.load(path)
    try:
        return capture.capture(tokens=1024, one_group=True)
    except OSError as error:
        pytest.skip(f"{capture.MODEL} cannot be downloaded, and no --real-inputs is given: {error}")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_layer(device, layers, dtype):
    assert layers
    for layer in layers:
        q, k, v = (x.to(device, dtype) for x in (layer.q, layer.k, layer.v))
        # The reference is slow on the CPU, so there it follows the last queries alone.
        check_call(q[:, -128:] if device == "cpu" else q, k, v, causal=True)
