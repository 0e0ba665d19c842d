"""Bad input raises an error that names the argument, and writes nothing."""

import numpy as np
import pytest
import torch

import onepass
from support import qkv, starts

UNTOUCHED = 7

# Each fault: the exception, what its message must say, and the change that causes it.
FAULTS = [
    (TypeError, "q must be a numpy.ndarray or a torch.Tensor, not list", "q", lambda x: [1.0]),
    (TypeError, "k must be a torch.Tensor.*ndarray", "k", lambda x: np.zeros(x.shape)),
    (TypeError, "v must be a torch.Tensor.*NoneType", "v", lambda x: None),
    (TypeError, "q has type torch.float64", "q", lambda x: x.double()),
    (TypeError, "v has type torch.int16", "v", lambda x: x.view(torch.int16)),
    (TypeError, "k must be a dense tensor", "k", lambda x: x.cpu().to_sparse()),
    (TypeError, "k must be a dense tensor", "k", lambda x: x.to("meta")),
    (TypeError, "seqused_k must be a torch.Tensor.*list", "seqused_k", lambda x: [1, 2]),
    (TypeError, "causal must be True or False", "causal", lambda x: "no"),
    (TypeError, "window must be a pair", "window", lambda x: 128),
    (TypeError, "window must be a pair", "window", lambda x: (1, 2, 3)),
    (TypeError, r"window\[0\] must be an integer", "window", lambda x: (1.5, 0)),
    (TypeError, "chunk must be an integer", "chunk", lambda x: "8"),
    (TypeError, "scale must be a number", "scale", lambda x: "big"),
    (TypeError, "scale must be a constant", "scale", lambda x: torch.ones(()).requires_grad_()),
    (TypeError, "softcap must be a constant", "softcap", lambda x: torch.ones(()).requires_grad_()),
    (ValueError, "v is a lazily negated view", "v", lambda x: x.cfloat().conj().imag),
    (ValueError, "align must be", "align", lambda x: "top"),
    (ValueError, "chunk", "chunk", lambda x: -1),
    (ValueError, "scale", "scale", lambda x: float("nan")),
    (ValueError, "softcap", "softcap", lambda x: -1),
    (ValueError, "sm_margin", "sm_margin", lambda x: -1),
    (ValueError, "q has 5 axes", "q", lambda x: x[None]),
    (ValueError, "q must be.*cu_seqlens_q", "q", lambda x: x[0]),
    (ValueError, "q must be", "q", lambda x: x[0, 0, 0, 0]),
    (ValueError, "k is int32", "k", lambda x: x.int()),
    (ValueError, "k's head size", "k", lambda x: x[..., :32]),
    (ValueError, "k has a batch of 1", "k", lambda x: x[:1]),
    (ValueError, "q's heads", "q", lambda x: x[:, :, :3]),
    (ValueError, "v must have shape", "v", lambda x: x[:, :9]),
    (ValueError, "out must have shape", "out", lambda x: x[:, :9]),
    (ValueError, "out must not overlap itself", "out", lambda x: x[:1].expand_as(x)),
    (
        NotImplementedError,
        "q requires grad, but a call with out",
        "q",
        lambda x: x.requires_grad_(),
    ),
    (NotImplementedError, "out requires grad", "out", lambda x: x.requires_grad_()),
    (ValueError, "sinks must have shape", "sinks", lambda x: x[:3]),
]


@pytest.mark.parametrize(("kind", "message", "name", "spoil"), FAULTS, ids=[f[1] for f in FAULTS])
@pytest.mark.parametrize("return_lse", [False, True])
def test_pytorch(device, kind, message, name, spoil, return_lse):
    q, k, v = qkv(device)
    out = torch.full_like(q, UNTOUCHED)
    arguments = {"q": q, "k": k, "v": v, "out": out, "sinks": q.new_zeros(4)}
    arguments[name] = spoil(arguments.get(name))
    with pytest.raises(kind, match=message):
        onepass.attention(**arguments, return_lse=return_lse)
    assert (out == UNTOUCHED).all()


def _unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    ("kind", "message", "name", "spoil"),
    [
        (TypeError, "q has type float64", "q", lambda x: x.astype(np.float64)),
        (TypeError, "k has type object", "k", lambda x: x.astype(object)),
        (TypeError, "k must be a numpy.ndarray.*Tensor", "k", torch.from_numpy),
        (TypeError, "v is not in this machine's byte order", "v", lambda x: x.astype(">f4")),
        (TypeError, "out is not in this machine's byte order", "out", lambda x: x.view(">f4")),
        (ValueError, "out is read-only", "out", lambda x: np.broadcast_to(x, x.shape)),
        (ValueError, "k is not aligned", "k", _unaligned),
    ],
)
def test_numpy(kind, message, name, spoil):
    q, k, v = (x.numpy() for x in qkv("cpu", dtype=torch.float32))
    out = np.full_like(q, UNTOUCHED)
    arguments = {"q": q, "k": k, "v": v, "out": out}
    arguments[name] = spoil(arguments[name])
    with pytest.raises(kind, match=message):
        onepass.attention(**arguments)
    assert (out == UNTOUCHED).all()


@pytest.mark.parametrize("bounds", [[0, 50, 40], [0, 30, 71], [-1, 30, 70]], ids=str)
def test_lengths_on_the_cpu_are_checked(bounds):
    q, k, v = qkv("cpu", (70,))
    with pytest.raises(ValueError, match="cu_seqlens_k"):
        onepass.attention(
            q, k, v, cu_seqlens_q=starts([30, 40], "cpu"), cu_seqlens_k=torch.tensor(bounds)
        )


def test_out_must_not_be_an_input(device):
    q, k, v = qkv(device)
    with pytest.raises(ValueError, match="out must not share memory with q"):
        onepass.attention(q, k, v, out=q)


def test_numpy_scalars_serve_as_options():
    q, k, v = qkv("cpu")
    plain = {"causal": True, "window": (9, 0), "chunk": 32, "scale": 0.25}
    held = {
        "causal": np.True_,
        "window": (np.int64(9), np.int32(0)),
        "chunk": np.int64(32),
        "scale": np.float32(0.25),
    }
    assert torch.equal(onepass.attention(q, k, v, **held), onepass.attention(q, k, v, **plain))
