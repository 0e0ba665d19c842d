"""Vulkan from Python and the command line. The loader reads its settings once, so each test that
needs a device runs in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import onepass


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )


def vulkan_info(**environment):
    backends = json.loads(python("-m", "onepass", "info", "--json", **environment).stdout)
    return next(each for each in backends["backends"] if each["name"] == "vulkan")


@pytest.fixture(scope="module")
def with_device():
    """The environment that finds the SDK's software driver, or else the machine's own."""
    sdk = Path(os.environ.get("VULKAN_SDK", "/nowhere"))
    environment = {}
    if drivers := list(sdk.glob("share/vulkan/icd.d/lvp_icd*.json")):
        environment = {"VK_DRIVER_FILES": str(drivers[0]), "LD_LIBRARY_PATH": str(sdk / "lib")}
    if reason := vulkan_info(**environment)["unavailable"]:
        (pytest.fail if "CI" in os.environ else pytest.skip)(reason)
    return environment


STRIDED_CALL = """
import numpy as np, onepass, pytest
random = np.random.default_rng(0)
q, k, v = random.standard_normal((3, 90, 4, 40), np.float32)
lengths = np.array([0, 25, 90])
options = dict(causal=True, cu_seqlens_q=lengths, cu_seqlens_k=lengths, return_lse=True)
arrays = q[::-1], k[:, ::2], v[:, 1::2, :24]
held = np.full((90, 4, 48), 7, np.float32)
out, lse = onepass.attention(*arrays, **options, out=held[..., ::2], device="vulkan")
expected_out, expected_lse = onepass.attention(*arrays, **options)
np.testing.assert_allclose(held[..., ::2], expected_out, atol=1e-5)
np.testing.assert_allclose(lse, expected_lse, atol=1e-5)
assert (held[..., 1::2] == 7).all()

with pytest.raises(ValueError, match="cu_seqlens_k"):
    onepass.attention(*arrays, **options | {"cu_seqlens_k": lengths + 1}, device="vulkan:0")
with pytest.raises(NotImplementedError, match="dropout"):
    onepass.attention(q[None], k[None], v[None], dropout=0.5, device="vulkan")
with pytest.raises(ValueError, match="vulkan:99"):
    onepass.attention(*arrays, **options, device="vulkan:99")
"""


def test_numpy_arrays_give_the_cpus_result(with_device):
    result = python("-c", STRIDED_CALL, **with_device)
    assert result.returncode == 0, result.stderr


def test_the_command_line_runs_files(with_device, tmp_path):
    arrays = np.random.default_rng(0).standard_normal((3, 1, 9, 2, 40), np.float32)
    files = [tmp_path / f"{name}.npy" for name in "qkv"]
    for file, array in zip(files, arrays, strict=True):
        np.save(file, array)
    out = tmp_path / "out.npy"
    result = python("-m", "onepass", "run", *files, "-o", out, "--device", "vulkan", **with_device)
    assert "ran on vulkan:0" in result.stdout, result.stderr
    np.testing.assert_allclose(np.load(out), onepass.attention(*arrays), atol=1e-5)


def test_info_says_why_there_is_no_device():
    nothing = {"VK_DRIVER_FILES": "/nowhere.json", "VK_ICD_FILENAMES": "/nowhere.json"}
    assert "install" in vulkan_info(**nothing)["unavailable"]


@pytest.mark.parametrize("device", ["cuda", "vulkan:", "vulkan:-1", 0])
def test_other_devices_are_refused(device):
    q = np.zeros((1, 1, 1, 8), np.float32)
    with pytest.raises(ValueError, match="device must be"):
        onepass.attention(q, q, q, device=device)


def test_tensors_are_not_moved():
    q = torch.zeros(1, 1, 1, 8)
    with pytest.raises(TypeError, match="only for NumPy"):
        onepass.attention(q, q, q, device="vulkan")
