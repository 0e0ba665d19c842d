"""`onepass.write_cache`, and the narrow formats."""

import numpy as np
import pytest
import torch

import onepass
from bench.narrow import widened
from cache_support import FLOAT8, FORMATS, Caches, on


def write(caches, device, k, v, slots):
    onepass.write_cache(**on(device, k=k, v=v, slots=slots), **caches.arguments)


def check_write(device, caches, k, v, slots):
    write(caches, device, k, v, slots)
    pages, page_size = caches.arguments["k_cache"].shape[:2]
    (kept,) = torch.where((slots >= 0) & (slots < pages * page_size))
    caches.expect(slots[kept] // page_size, slots[kept] % page_size, k[kept], v[kept])
    caches.check()


@pytest.mark.parametrize("cache_format", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "dims", "layout"),
    [
        (torch.bfloat16, (128, 128), "dense"),
        (torch.float16, (64, 512), "heads_first"),
        (torch.float32, (72, 8), "dense"),
        (torch.bfloat16, (40, 80), "shifted"),
        (torch.float16, (100, 2), "strided"),
        (torch.float32, (58, 578), "heads_first"),
    ],
)
def test_tokens_land_in_their_slots(device, cache_format, dtype, dims, layout):
    caches = Caches(device, (9, 5, 3), dims, FORMATS[cache_format] or dtype, layout)
    k, v = (torch.randn(33, 3, dim, dtype=dtype) for dim in dims)
    k[2] = 0
    slots = torch.randperm(45)[:30]  # The last tokens have no slots.
    slots[[0, 7, 29]] = torch.tensor([-1, -5, -(2**62)])
    check_write(device, caches, k, v, slots)


def test_odd_head_sizes_and_sources_that_are_views(device):
    caches = Caches(device, (4, 3, 7), (59, 59))
    fused = torch.randn(10, 7, 3, 59, dtype=torch.bfloat16, device=device)
    slots = torch.randperm(12, dtype=torch.int32)[:10]
    write(caches, device, fused[:, :, 1], fused[:, :, 2], slots)
    caches.expect(slots // 3, slots % 3, fused[:, :, 1].cpu(), fused[:, :, 2].cpu())
    caches.check()


@pytest.mark.cuda
def test_enough_tokens_that_a_team_takes_several_heads():
    caches = Caches("cuda", (600, 16, 5), (136, 8), torch.uint8)
    k, v = (torch.randn(9000, 5, dim, dtype=torch.bfloat16) for dim in (136, 8))
    check_write("cuda", caches, k, v, torch.randperm(9600)[:9000])


@pytest.mark.cuda
@pytest.mark.parametrize("cache_format", ["same", "int4"])
def test_a_gpu_skips_slots_past_the_cache(cache_format):
    caches = Caches("cuda", (3, 4, 2), dtype=FORMATS[cache_format] or torch.bfloat16)
    k, v = torch.randn(2, 7, 2, 64, dtype=torch.bfloat16)
    slots = torch.tensor([11, 12, 2**31, 2**32 + 1, 2**63 - 1, -(2**32) + 2, 0])
    check_write("cuda", caches, k, v, slots)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_rounds_to_float8_as_in_pytorch(device, dtype):
    k = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(512, 1, 128)
    caches = torch.zeros(2, 1, 512, 1, 128, device=device).to(FLOAT8)
    descale = torch.tensor(0.3)
    arguments = on(device, k=k, v=k, slots=torch.arange(512), v_descale=descale)
    onepass.write_cache(k_cache=caches[0], v_cache=caches[1], **arguments)
    wanted = torch.stack([k.float(), k.float() / descale]).clamp(-448, 448).to(FLOAT8)
    actual = caches[:, 0].cpu().float()
    torch.testing.assert_close(actual, wanted.float(), rtol=0, atol=0, equal_nan=True)


def read_back(device, dtype, k):
    """The integers and the scales that (tokens, 1, 64) keys become."""
    caches = Caches(device, (1, len(k), 1), dtype=dtype)
    write(caches, device, k, k, torch.arange(len(k)))
    return widened(caches.arguments["k_cache"][0].cpu()), caches.arguments["k_scale"][0].cpu()


@pytest.mark.parametrize(("dtype", "levels"), [(torch.int8, 256), (torch.uint8, 16)])
def test_integers_use_every_level_and_are_the_nearest(device, dtype, levels):
    k = torch.randn(200, 1, 64) * torch.logspace(-30, 30, 200)[:, None, None]
    integers, scale = read_back(device, dtype, k)
    assert len(integers.unique()) == levels
    steps = (k / scale[..., None] - integers).abs()
    assert steps[integers < levels // 2 - 1].max() <= 0.5001
    assert steps.max() <= 1


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_tiny_rows_read_as_zero_and_broken_rows_stay_broken(device, dtype):
    k = torch.zeros(4, 1, 64)
    k[:, 0, 37] = torch.tensor([0, 1e-39, torch.nan, torch.inf])
    integers, scale = read_back(device, dtype, k)
    values = integers * scale[..., None]
    assert values[:2].eq(0).all()
    assert not values[2:].isfinite().any()


def test_no_tokens(device):
    caches = Caches(device, (2, 4, 2))
    empty = torch.empty(0, 2, 64, dtype=torch.bfloat16)
    check_write(device, caches, empty, empty, torch.arange(0))


def test_numpy_arrays():
    k, v = np.arange(48, dtype=np.float16).reshape(2, 3, 1, 8)
    k_cache, v_cache = np.zeros((2, 2, 2, 1, 8), np.float16)
    onepass.write_cache(k, v, k_cache, v_cache, np.array([3, 0, 1]))
    assert (v_cache.reshape(4, 1, 8)[[3, 0, 1]] == v).all()
    v_cache.flags.writeable = False
    with pytest.raises(ValueError, match="v_cache is read-only"):
        onepass.write_cache(k, v, k_cache, v_cache, np.array([2]))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("cache_format", "change", "message"),
    [
        ("same", {"slots": torch.tensor([0, 1, 8])}, r"slots\[2\] \(8\) must be less than"),
        ("same", {"slots": torch.arange(4)}, "slots has 4 entries"),
        ("same", {"slots": torch.zeros(3)}, "slots must be int32 or int64"),
        ("same", {"slots": [0, 1, 2]}, "slots must be a torch.Tensor"),
        ("same", {"k": zeros(1, 3, 2, 64)}, r"k must be \(tokens, heads, dim\)"),
        ("same", {"k": zeros(3, 2, 32)}, "k_cache's head size"),
        ("same", {"k": zeros(3, 2, 64, dtype=torch.half)}, "k_cache is bfloat16 but must be"),
        ("same", {"v": zeros(2, 2, 64)}, "v must have shape"),
        ("same", {"k": zeros(3, 1, 64), "v": zeros(3, 1, 64)}, "k_cache's heads"),
        ("same", {"v_cache": zeros(2, 3, 2, 64)}, "v_cache must have shape"),
        ("same", {"v_cache": zeros(64).expand(2, 4, 2, 64)}, "must not overlap itself"),
        ("same", dict.fromkeys(["k_cache", "v_cache"], zeros(2, 4, 2, 64)), "share memory"),
        ("same", {"k_descale": torch.ones(2)}, "k_descale is only for float8"),
        ("same", {"k": zeros(3, 2, 64).requires_grad_()}, "requires grad"),
        ("float8", {"v_descale": torch.ones(3)}, "v_descale must broadcast"),
        ("float8", {"v_descale": torch.zeros(2)}, "v_descale must be finite and not zero"),
        ("float8", {"k_scale": torch.ones(2, 4, 2)}, "k_scale is only for int8"),
        ("int8", {"v_scale": None}, "v_scale is needed"),
        ("int8", {"v_scale": torch.ones(2, 4)}, "v_scale must have shape"),
        ("int4", {"k": zeros(3, 2, 32)}, "two to a byte"),
    ],
)
def test_bad_input_is_refused_before_any_write(cache_format, change, message):
    caches = Caches("cpu", (2, 4, 2), dtype=FORMATS[cache_format] or torch.bfloat16)
    good = {"k": zeros(3, 2, 64), "v": zeros(3, 2, 64), "slots": torch.arange(3)}
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        onepass.write_cache(**good | caches.arguments | change)
    caches.check()


@pytest.mark.parametrize("cache_format", ["same", "int4"])
def test_compiled_call_writes_in_place(cache_format):
    caches = Caches("cpu", (2, 4, 2), dtype=FORMATS[cache_format] or torch.bfloat16)
    k, v = torch.randn(2, 3, 2, 64, dtype=torch.bfloat16)
    compiled = torch.compile(onepass.write_cache, backend="aot_eager", fullgraph=True)
    compiled(k, v, slots=torch.arange(3), **caches.arguments)
    caches.expect(0, slice(3), k, v)
    caches.check()
