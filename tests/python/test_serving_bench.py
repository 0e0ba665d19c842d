"""The serving benchmark's bookkeeping. Nothing here depends on how long anything takes."""

import json
from dataclasses import replace
from itertools import count

import pytest

from bench.contenders import INVARIANT, OURS, ours
from bench.serving import __main__ as command
from bench.serving.engine import Engine
from bench.serving.model import SHAPES, Model
from bench.serving.requests import Figures, Request, Traffic
from bench.serving.server import Server, take_turns

TINY = "--model tiny --input-tokens 70 --output-tokens 20 --step-tokens 48 --seats 9"
STEADY = "--steady --in-flight 6 --seconds 0.125"


@pytest.fixture(autouse=True)
def _every_step_takes_10_ms(monkeypatch):
    ticks = count()
    monkeypatch.setattr("bench.serving.server.perf_counter", lambda: next(ticks) / 100)


def model():
    return Model(replace(SHAPES["tiny"], dtype="fp32"), pages=12, longest=64, device="cpu")


def served(traffic, seats, step_tokens):
    server = Server(Engine(model(), ours, seats), traffic, step_tokens)
    take_turns([server])
    return server


def test_batching_and_chunking_change_no_token():
    traffic = Traffic(rate=50, arrivals=5, input_tokens=40, output_tokens=12)
    answers = [request.tokens for request in served(traffic, seats=3, step_tokens=17).requests]
    assert [len(tokens) for tokens in answers] == [52] * 5

    # With no cache to lean on, the whole text but its last token leads to that token.
    engine = Engine(model(), ours, seats=1)
    for tokens in answers:
        batches = ([(Request(tokens, 0, seat=0), length)] for length in range(40, 52))
        assert [engine.next_tokens(batch)[0] for batch in batches] == tokens[40:]


def test_a_lone_request_waits_for_its_chunks():
    figures = served(Traffic(1, 1, input_tokens=40, output_tokens=12), 1, step_tokens=16).figures()
    assert (figures.median_ttft_ms, figures.median_tpot_ms) == pytest.approx((30, 10))


def test_figures():
    requests = [
        Request([], 0, arrival=1.0, token_times=[1.5 + 0.02 * n for n in range(10)]),
        Request([], 0, arrival=None, token_times=[0.04 * n for n in range(9)]),
        Request([], 0, arrival=1.9, token_times=[2.0]),
    ]
    figures = Figures.of(requests, Traffic(1, 2, 5, output_tokens=10), seconds=4)
    assert list(vars(figures).values()) == pytest.approx([0.5, 300, 496, 30, 39.8])


@pytest.mark.usefixtures("flash_attention_3")
@pytest.mark.parametrize(
    ("device", "mode"),
    [
        ("cpu", "--requests 3"),
        ("cpu", STEADY),
        pytest.param("cuda", STEADY, marks=pytest.mark.cuda),
    ],
)
def test_a_whole_run(device, mode, tmp_path, capsys):
    results = tmp_path / "results.json"
    assert (
        command.main(f"{TINY} {mode} --device {device} --rate 9 30 --json {results}".split()) == 0
    )
    report = json.loads(results.read_text())
    assert (list(report["by_rate"]), report["left_out"]) == (["9.0", "30.0"], {})
    for figures in report["by_rate"].values():
        assert figures[OURS] == pytest.approx(figures["fa3"])
        assert figures[OURS] == pytest.approx(figures[INVARIANT])
        assert figures[OURS]["median_tpot_ms"] == pytest.approx(10)
    assert "onepass against fa3" in capsys.readouterr().out


def test_a_wrong_contender_is_not_timed(monkeypatch, capsys):
    monkeypatch.setattr(command, "ours", lambda each, **_: ours(replace(each, causal=False)))
    assert command.main(f"{TINY} --device cpu --contenders onepass".split()) == 1
    assert "onepass left out (ValueError: wrong result" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steady --in-flight 10", "--in-flight must be at most"),
        ("--step-tokens 8", "--step-tokens must be at least"),
        ("--model llama-3-8b", "add --model tiny"),
    ],
)
def test_bad_options_are_refused(flags, message, capsys):
    assert command.main(f"{TINY} --device cpu {flags}".split()) == 2
    assert message in capsys.readouterr().err
