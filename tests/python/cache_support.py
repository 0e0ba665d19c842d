"""Caches between guard bands, and what should be written to them, in plain PyTorch."""

import torch

FLOAT8 = torch.float8_e4m3fn
FORMATS = {"same": None, "float8": FLOAT8, "int8": torch.int8, "int4": torch.uint8}


def quantised(values, dtype, descale=1.0):
    """What a cache of `dtype` holds for float32 `values`, and their scales if it has any."""
    if dtype == FLOAT8:
        return (values / descale).clamp(-448, 448).to(FLOAT8), None
    if dtype.is_floating_point:
        return values.to(dtype), None
    lowest = -128 if dtype == torch.int8 else -8
    low, high = values.aminmax(dim=-1, keepdim=True)
    scale = torch.where(-low >= high, low, high) / lowest + 0.0
    levels = (values * scale.reciprocal()).nan_to_num(0).round().clamp(max=-1 - lowest).char()
    if dtype == torch.uint8:
        levels = (levels[..., ::2] & 15 | levels[..., 1::2] << 4).view(torch.uint8)
    return levels, scale[..., 0]


def turned(rows, cos, sin, positions, interleaved):
    """(tokens, heads, dim) with rotary embedding, in float32."""
    cos, sin = (table[positions, None].float() for table in (cos, sin))
    pairs = cos.shape[-1]
    first, second = slice(pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    x, y = rows[..., first].float(), rows[..., second].float()
    result = rows.to(torch.float32, copy=True)
    result[..., first], result[..., second] = x * cos - y * sin, y * cos + x * sin
    return result


def rotary_tables(positions, pairs, dtype=torch.bfloat16):
    """With 16-bit tables and inputs each product is exact, so results can be compared exactly."""
    angles = torch.rand(positions, pairs) * 2 * torch.pi
    return {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}


def on(device, **arguments):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}


class Guarded:
    """A tensor within random bytes, and on the CPU a copy of what they all should become."""

    def __init__(self, device, shape, dtype, layout):
        margin, step = {"shifted": (1, 1), "strided": (16, 2)}.get(layout, (16, 1))
        order = [0, 2, 1, 3][: len(shape)] if layout == "heads_first" else range(len(shape))
        outer = [shape[axis] + 2 for axis in order]
        outer[-1] = step * (outer[-1] - 2) + 2 * margin
        inner = (*[slice(1, -1)] * (len(shape) - 1), slice(margin, -margin, step))
        self._wanted = torch.randint(256, (*outer[:-1], outer[-1] * dtype.itemsize)).byte()
        self._bytes = self._wanted.to(device, copy=True)
        self.tensor, self.wanted = (
            x.view(dtype)[inner].permute(*order) for x in (self._bytes, self._wanted)
        )

    def check(self):
        torch.testing.assert_close(self._bytes.cpu(), self._wanted, rtol=0, atol=0)


class Caches:
    """The cache arguments of a call. `rows` is (batch or pages, tokens, heads)."""

    def __init__(self, device, rows, dims=(64, 64), dtype=torch.bfloat16, layout="dense", batch=()):
        self.dtype, self.parts, self.descales = dtype, {}, {}
        for name, dim in zip("kv", dims, strict=True):
            size = dim // 2 if dtype == torch.uint8 else dim
            self.parts[f"{name}_cache"] = Guarded(device, (*rows, size), dtype, layout)
            if dtype == FLOAT8:
                self.descales[f"{name}_descale"] = torch.rand(*batch, rows[2]) / 50 + 0.002
            elif not dtype.is_floating_point:
                self.parts[f"{name}_scale"] = Guarded(device, rows, torch.float32, layout)
        self.arguments = on(device, **self.descales)
        self.arguments |= {name: part.tensor for name, part in self.parts.items()}

    def expect(self, entries, tokens, k, v, sequence=...):
        """Rows `[entries, tokens]` should come to hold `k` and `v`."""
        for name, values in (("k", k), ("v", v)):
            descale = self.descales[f"{name}_descale"][sequence][:, None] if self.descales else 1
            stored, scale = quantised(values.float(), self.dtype, descale)
            self.parts[f"{name}_cache"].wanted[entries, tokens] = stored
            if scale is not None:
                self.parts[f"{name}_scale"].wanted[entries, tokens] = scale

    def check(self):
        """What was expected is written, bit for bit, and nothing else."""
        for part in self.parts.values():
            part.check()
