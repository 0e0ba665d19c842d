"""The CUDA kernels compile well, which needs NVRTC but no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# A process opens only one NVRTC, so each compilation runs in a new one.
WARM = """
import json, sys
import onepass

layers = []
for dtype, head_dim, value_dim, options in json.loads(sys.argv[1]):
    for name, value in options.items():
        if isinstance(value, str):
            options[name] = (onepass.MaskKind if name == "mask" else onepass.DType)[value]
    layers.append(onepass.LayerKind(onepass.DType[dtype], head_dim, value_dim, **options))
    layers[-1].backward = True
kernels = []
onepass.warm(sys.argv[2], layers, lambda k: kernels.append((k.name, k.was_cached, k.compiler_log)))
print(json.dumps(kernels))
"""

WHEELS = {
    12: ("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
    13: ("nvidia-cuda-nvrtc", "nvidia/cu13/lib/libnvrtc.so.13"),
}

# ptxas only remarks on these, and the kernel then runs right but far slower.
SLOW_CODE_NOTE = re.compile(r"Performance Loss|serialized|setmaxnreg.*ignored|C75\d\d", re.I)
LOCAL_MEMORY = re.compile(r"(\d+) bytes (?:stack frame|spill stores|spill loads)")


def layer(dtype, head_dim, value_dim=None, **options):
    return dtype, head_dim, value_dim or head_dim, options


FLOAT8 = {"cache_dtype": "float8_e4m3fn", "float8_queries": True}
SMALL = layer("bfloat16", 32)
FOR_EVERY_NVRTC = [
    layer("bfloat16", 128),
    layer("float16", 64, alibi=True),
    layer("bfloat16", 256, softcap=True),
    layer("bfloat16", 192, 128),
    layer("bfloat16", 128, paged=True),
    layer("bfloat16", 64, 512, paged=True, latent=True),
    layer("bfloat16", 128, paged=True, **FLOAT8),
]
SPREAD = [
    *FOR_EVERY_NVRTC,
    *(layer("bfloat16", size) for size in (1, 40, 64, 80, 96, 160, 192, 224, 256)),
    *(layer("float16", size) for size in (59, 72, 100, 128, 256)),
    layer("bfloat16", 64, 256),
    layer("float16", 256, 8),
    layer("bfloat16", 64, softcap=True),
    layer("bfloat16", 128, softcap=True),
    layer("bfloat16", 128, alibi=True),
    layer("float16", 96, softcap=True, alibi=True),
    layer("float16", 256, softcap=True, alibi=True),
    layer("bfloat16", 512),
    layer("bfloat16", 128, paged=True, batch_invariant=True),
    layer("bfloat16", 128, paged=True, cache_dtype="uint8"),
    layer("float16", 64, paged=True, cache_dtype="int8"),
    layer("bfloat16", 128, mask="boolean"),
    layer("bfloat16", 128, mask="documents"),
    layer("bfloat16", 128, bias_dtype="bfloat16"),
    layer("float16", 256, softcap=True, **FLOAT8),
    layer("bfloat16", 256, quantize=True),
    layer("bfloat16", 128, quantize=True),
    layer("bfloat16", 128, dropout=True),
    layer("bfloat16", 128, mask="blocks"),
]


def name_of(layer):
    dtype, head_dim, value_dim, options = layer
    return "-".join([dtype, str(head_dim), str(value_dim), *options])


def nvrtc_of_wheel(major):
    wheel, library = WHEELS[major]
    for folder in sys.path:
        if Path(folder, library).exists():
            return Path(folder, library)
    return pytest.skip(f"{wheel} is not installed")


def warm(layers, cache, nvrtc, architecture="sm_90a"):
    result = subprocess.run(
        [sys.executable, "-c", WARM, json.dumps(layers), architecture],
        env={**os.environ, "ONEPASS_CACHE_DIR": str(cache), "ONEPASS_NVRTC": str(nvrtc)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def faults_in(log):
    assert LOCAL_MEMORY.search(log), f"ptxas gave no report:\n{log}"
    return [
        line.strip()
        for line in log.splitlines()
        if SLOW_CODE_NOTE.search(line) or any(map(int, LOCAL_MEMORY.findall(line)))
    ]


@pytest.mark.parametrize(
    ("major", "layer"),
    [
        pytest.param(major, layer, id=f"nvrtc{major}-{name_of(layer)}")
        for major, layers in ((13, SPREAD), (12, FOR_EVERY_NVRTC))
        for layer in layers
    ],
)
def test_kernels_stay_in_registers_and_keep_wgmma_asynchronous(major, layer, tmp_path_factory):
    # A kernel that layers share is checked by the first test that compiles it.
    cache = tmp_path_factory.getbasetemp() / f"nvrtc{major}"
    kernels = warm([layer], cache, nvrtc_of_wheel(major))
    assert {"write_cache", "merge"} < {name for name, _, _ in kernels}
    _, head_dim, _, options = layer
    is_trainable = head_dim <= 256 and not options.keys() & {"paged", "cache_dtype", "quantize"}
    assert any(name.startswith("backward") for name, _, _ in kernels) == is_trainable
    logs = {name: log for name, was_cached, log in kernels if not was_cached}
    assert logs
    assert {name: faults for name, log in logs.items() if (faults := faults_in(log))} == {}


# Cards with the same shared memory get the same tiles, so they share the layers among them.
LAYERS_BY_ARCHITECTURE = {
    "sm_80": [layer("bfloat16", 128), layer("bfloat16", 64)],
    "sm_86": [layer("bfloat16", 128), layer("bfloat16", 128, paged=True, **FLOAT8)],
    "sm_89": [layer("bfloat16", 128, paged=True), layer("bfloat16", 64, 512, latent=True)],
    "sm_90a": [SMALL],
    "sm_100": [layer("bfloat16", 64)],
    "sm_120": [layer("bfloat16", 128), layer("bfloat16", 256)],
}


@pytest.mark.parametrize(("architecture", "layers"), LAYERS_BY_ARCHITECTURE.items())
def test_each_architecture_gets_its_own_kernels_without_spills(architecture, layers, tmp_path):
    kernels = warm(layers, tmp_path, nvrtc_of_wheel(13), architecture)
    assert {name: faults for name, _, log in kernels if (faults := faults_in(log))} == {}
    assert all(f"for '{architecture}'" in log for _, _, log in kernels)
    # An entry holds the text that the host wrote, which is the only place for this instruction.
    has_wgmma = any(b"wgmma.mma_async" in entry.read_bytes() for entry in tmp_path.iterdir())
    assert has_wgmma == (architecture == "sm_90a")


@pytest.mark.parametrize(
    "line",
    [
        "16 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads",
        "0 bytes stack frame, 40 bytes spill stores, 40 bytes spill loads",
        "ptxas info : (C7510) Potential Performance Loss: wgmma.mma_async instructions are "
        "serialized due to insufficient register resources for the wgmma pipeline",
        "ptxas info : (C7508) Potential Performance Loss: 'setmaxnreg' ignored; unable to "
        "determine register count at entry.",
    ],
)
def test_slow_code_is_noticed(line):
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert faults_in(f"{clean}\n{line}") == [line]


def test_nvrtc_is_found_unaided_and_a_cached_kernel_does_not_need_it(tmp_path):
    nvrtc_of_wheel(12)  # Suits every driver, so the search must succeed.
    cold = warm([SMALL], tmp_path, nvrtc="")
    again = warm([SMALL], tmp_path, nvrtc=tmp_path / "missing.so")
    assert {was_cached for _, was_cached, _ in cold} == {False}
    assert [was_cached for _, was_cached, _ in again] == [True] * len(cold)
