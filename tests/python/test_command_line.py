"""The `onepass` command."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import onepass
from onepass import _cli
from onepass._cli.model_config import layer_kinds
from support import assert_accurate, output_of, qkv, start_python, starts

NPY_FILES = "q.npy k.npy v.npy"


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def succeeds(capsys):
    def run(command):
        status, printed = _cli.main(command.split()), capsys.readouterr()
        assert status == 0, printed
        return printed.out

    return run


@pytest.fixture
def refuses(capsys):
    """The command fails with one line that matches, and leaves the folder as it was."""

    def files():
        return {path: path.read_bytes() for path in Path().iterdir()}

    def run(command, message):
        before = files()
        assert _cli.main(command.split()) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert re.search(message, line), line
        assert files() == before

    return run


def save_npy(convert=lambda x: x):
    arrays = [x.numpy() for x in qkv("cpu", (2, 30), dims=(16, 8), dtype=torch.float32)]
    for name, array in zip("qkv", arrays, strict=True):
        np.save(name, convert(array))
    return arrays


def test_info(succeeds):
    assert "cpu back end, ready" in succeeds("info")
    backends = {each["name"]: each for each in json.loads(succeeds("info --json"))["backends"]}
    assert backends["cpu"]["devices"][0]["unavailable"] is None
    assert backends["cuda"]["unavailable"] or backends["cuda"]["devices"]


def test_check(succeeds, device):
    case = onepass.check_cases()[0]
    printed = succeeds(f"check --backend {device} --case {case}")
    assert re.fullmatch(r"[1-9]\d* passed, 0 failed, 0 skipped", printed.splitlines()[-1])


def test_run_with_a_mask_and_a_bias(succeeds):
    inputs = [torch.from_numpy(array) for array in save_npy()]
    mask, bias = torch.rand(30, 30) < 0.5, torch.randn(4, 1, 30)
    np.save("mask", mask.numpy())
    np.save("bias", bias.double().numpy())
    succeeds(f"run {NPY_FILES} --mask mask.npy --bias bias.npy -o out.npy")
    assert_accurate(torch.from_numpy(np.load("out.npy")), *inputs, mask=mask, bias=bias)


def test_check_reports_a_failure(capsys, monkeypatch):
    failure = SimpleNamespace(verdict=onepass.Verdict.failed, detail="row 3 is NaN")
    monkeypatch.setattr(onepass, "check", lambda case, device: failure)
    assert _cli.main(["check", "--backend", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert "row 3 is NaN" in printed
    assert printed.endswith(f"0 passed, {len(onepass.check_cases())} failed, 0 skipped\n")


def test_check_replaces_the_random_problems_that_are_skipped(succeeds):
    printed = succeeds("check --backend cpu --random 3 --seed 36")  # 36 to 38 need CUDA.
    assert printed.endswith("3 passed, 0 failed, 3 skipped\n")
    assert succeeds("check --backend cpu --case random/40").endswith(
        "1 passed, 0 failed, 0 skipped\n"
    )


def test_check_refuses_what_cannot_run(refuses):
    refuses("check --random 0", "--random must be at least 1")
    refuses("check --seed 5", "--seed needs --random")
    refuses("check --backend tpu", "no back end 'tpu': choose from")
    refuses("check --case nothing", "no case is named")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"hidden_size": 4096, "num_attention_heads": 32, "torch_dtype": "bfloat16"},
            [("bfloat16", 128, 128, False, False)],
        ),
        (
            {"dtype": "float16", "text_config": {"head_dim": 256, "attn_logit_softcapping": 50.0}},
            [("float16", 256, 256, True, False)],
        ),
        (
            {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64},
            [("bfloat16", 192, 128, False, False), ("float16", 192, 128, False, False)],
        ),
        (
            {"d_model": 4096, "n_heads": 32, "attn_config": {"alibi": True}, "dtype": "bfloat16"},
            [("bfloat16", 128, 128, False, True)],
        ),
        (
            {"model_type": "bloom", "n_embed": 1024, "n_head": 16, "dtype": "float16"},
            [("float16", 64, 64, False, True)],
        ),
    ],
    ids=["llama", "gemma", "deepseek", "mpt", "bloom"],
)
def test_model_configs(config, expected):
    Path("config.json").write_text(json.dumps(config))
    kinds = layer_kinds(Path())
    assert [(k.dtype.name, k.head_dim, k.value_dim, k.softcap, k.alibi) for k in kinds] == expected


def test_warm_covers_each_way_of_serving(monkeypatch, succeeds):
    def warmed(flags):
        layers = []
        monkeypatch.setattr(onepass, "warm", lambda arch, kinds, report: layers.extend(kinds))
        succeeds(f"warm --arch sm_90a --config config.json {flags}")
        return layers

    deepseek = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    Path("config.json").write_text(json.dumps(deepseek | {"kv_lora_rank": 512, "dtype": "float16"}))
    assert [(k.head_dim, k.value_dim, k.latent, k.paged) for k in warmed("")] == [
        (192, 128, False, False),
        (192, 128, False, True),
        (64, 512, True, False),
        (64, 512, True, True),
    ]
    fast = [(k.head_dim, k.quantize) for k in warmed("--layout dense --quantize")]
    assert fast == [(192, False), (192, True), (64, False)]
    layers = warmed("--layout paged --cache-dtype int4 --float8-queries --batch-invariant")
    assert {(k.cache_dtype, k.float8_queries, k.paged, k.batch_invariant) for k in layers} == {
        (None, False, True, True),
        (onepass.DType.uint8, False, True, True),
        (onepass.DType.float8_e4m3fn, True, True, True),
    }


def test_warm_fills_the_cache(tmp_path):
    Path("config.json").write_text('{"head_dim": 256, "dtype": "bfloat16"}')
    code = "import sys; from onepass._cli import main; sys.exit(main({!r}.split()))"
    first, second = (
        output_of(start_python(code.format(command), ONEPASS_CACHE_DIR=str(tmp_path / "cache")))
        for command in ("warm --arch sm_90a --config config.json", "warm --head-dim 256")
    )
    compiled = re.search(r"sm_90a: ([1-9]\d*) compiled, 0 already cached$", first)[1]
    assert second.endswith(f"sm_90a: 0 compiled, {compiled} already cached")


def test_warm_adds_the_backward_pass_when_asked(tmp_path):
    code = "import sys; from onepass._cli import main; sys.exit(main({!r}.split()))"
    without, with_backward = (
        output_of(start_python(code.format(command), ONEPASS_CACHE_DIR=str(tmp_path / "cache")))
        for command in ("warm --head-dim 192", "warm --head-dim 192 --backward")
    )
    assert "backward" not in without
    assert re.search(r"backward bfloat16 192/192, dq dk.*: compiled", with_backward)


def test_warm_refuses(refuses):
    Path("empty.json").write_text("{}")
    Path("broken.json").write_text("{")
    Path("quoted.json").write_text('{"hidden_size": "4096", "num_attention_heads": 32}')
    refuses("warm --config quoted.json", "hidden_size must be a whole number")
    refuses("warm --config empty.json", "neither head_dim")
    refuses("warm --config broken.json", "broken.json is not JSON")
    refuses("warm --config absent.json", "absent.json")
    refuses("warm --arch sm_12", "sm_12")
    refuses("warm --head-dim 600", "600")
    refuses("warm --head-dim 512 --quantize", "quantize needs head sizes of at most 256")


@pytest.mark.parametrize(
    ("convert", "flags"),
    [
        pytest.param(lambda x: x, "", id="plain"),
        pytest.param(np.asfortranarray, "", id="fortran"),
        pytest.param(lambda x: x.astype(">f4"), "", id="big-endian"),
        pytest.param(lambda x: x.astype(np.float64), "--dtype float32", id="float64"),
    ],
)
def test_run_reads_npy_as_people_save_it(succeeds, convert, flags):
    arrays = save_npy(convert)
    printed = succeeds(f"run {NPY_FILES} -o out.npy --lse lse.npy --causal --window 9 -1 {flags}")
    out, lse = onepass.attention(*arrays, causal=True, window=(9, None), return_lse=True)
    assert printed.startswith("ran on cpu")
    np.testing.assert_array_equal(np.load("out.npy"), out, strict=True)
    np.testing.assert_array_equal(np.load("lse.npy"), lse, strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_run_on_an_npz_file(succeeds, save):
    q, k, v = save_npy()
    save("in", q=np.asfortranarray(q), k=k.astype(">f4"), v=v, seqused_k=[30, 7])
    succeeds("run in.npz -o out.npz")
    expected = onepass.attention(q, k, v, seqused_k=np.array([30, 7]))
    with np.load("out.npz") as written:
        np.testing.assert_array_equal(written["out"], expected, strict=True)


def test_run_with_heads_before_tokens(succeeds):
    arrays = save_npy(lambda x: x.swapaxes(1, 2))
    assert "--heads-first" in succeeds("run k.npy k.npy v.npy -o out.npy")
    succeeds(f"run {NPY_FILES} -o out.npy --heads-first")
    np.testing.assert_array_equal(np.load("out.npy"), onepass.attention(*arrays).swapaxes(1, 2))


def test_run_widens_bfloat16_for_npy(succeeds):
    arrays = [x.astype(ml_dtypes.bfloat16) for x in save_npy(lambda x: x.astype("bfloat16"))]
    succeeds(f"run {NPY_FILES} -o out.npy --device cpu")
    expected = onepass.attention(*arrays).astype(np.float32)
    np.testing.assert_array_equal(np.load("out.npy"), expected, strict=True)


def test_run_on_a_packed_safetensors_file(succeeds, device):
    tensors = dict(zip("qkv", qkv("cpu", (100,)), strict=True))
    tensors |= {"cu_seqlens_q": starts([30, 70], "cpu"), "cu_seqlens_k": starts([60, 40], "cpu")}
    safetensors.torch.save_file(tensors, "in.safetensors")
    np.save("sinks", np.arange(4.0))
    printed = succeeds(f"run in.safetensors -o out.safetensors --sinks sinks.npy --device {device}")
    assert printed.startswith(f"ran on {device}")
    out = safetensors.torch.load_file("out.safetensors")["out"]
    assert_accurate(out, **tensors, sinks=torch.arange(4.0))


@pytest.mark.parametrize(
    ("convert", "flags", "message"),
    [
        (lambda x: x.astype(np.float64), "", "q is float64.*--dtype float32"),
        (lambda x: x.astype(object), "", "cannot read q.npy.*allow_pickle"),
        (lambda x: x.swapaxes(1, 2)[:, :, : 30 - x.shape[2]], "", "q's heads.*--heads-first"),
        (lambda x: x.astype(np.complex64), "--dtype float32", "q has type complex64"),
        (lambda x: x.astype(ml_dtypes.float8_e4m3fn), "--dtype float32", "q has type .V1: save"),
        (lambda x: x * 1e6, "--dtype float16", "q has values too large for float16"),
        (lambda x: x, "--softcap -1", "softcap"),
        (lambda x: x, "--device tpu", "no back end 'tpu'"),
        (lambda x: x, "--lse absent/lse.npy", "cannot write absent/lse.npy"),
        (lambda x: x, "--lse q.npy", "q.npy is named twice"),
        (lambda x: x, "--lse lse.txt", "lse.txt must be a .npy, .npz or .safetensors"),
    ],
)
def test_run_refuses_and_keeps_the_old_output(refuses, convert, flags, message):
    save_npy(convert)
    Path("out.npy").write_text("an earlier result")
    refuses(f"run {NPY_FILES} -o out.npy {flags}", message)


def test_run_refuses_broken_files(refuses):
    save_npy()
    Path("cut.npy").write_bytes(Path("q.npy").read_bytes()[:200])
    Path("junk.safetensors").write_text("junk")
    safetensors.torch.save_file({"query": torch.zeros(1)}, "other.safetensors")
    safetensors.torch.save_file({"q": torch.zeros(1).to(torch.float8_e4m3fn)}, "fp8.safetensors")
    Path("junk.npz").write_text("junk")
    Path("header.npy").write_bytes(Path("q.npy").read_bytes().replace(b"}", b"(", 1))
    refuses("run junk.npz -o out.npy", "cannot read junk.npz: File is not a zip file")
    refuses("run header.npy k.npy v.npy -o out.npy", "cannot read header.npy")
    refuses("run cut.npy k.npy v.npy -o out.npy", "cannot read cut.npy")
    refuses("run absent.npy k.npy v.npy -o out.npy", "absent.npy")
    refuses("run junk.safetensors -o out.npy", "cannot read junk.safetensors")
    refuses("run fp8.safetensors -o out.npy", "fp8.safetensors")
    refuses("run other.safetensors -o out.npy", "no tensor 'q': it holds query")
    refuses("run q.npy k.npy -o out.npy", "or three files")
