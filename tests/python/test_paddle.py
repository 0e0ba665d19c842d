"""`onepass.paddle` with the real Paddle on the CPU.

Paddle stays out of this process, because importing it installs its own signal handlers.
"""

from importlib.util import find_spec

import pytest

from support import documented_examples, output_of, pass_in_new_process, start_python

pytestmark = pytest.mark.skipif(not find_spec("paddle"), reason="paddlepaddle is not installed")


def test_the_cases():
    pass_in_new_process("paddle_cases.py")


def test_the_documented_example_needs_no_torch_and_patches_nothing():
    (example,) = documented_examples("paddle.md")
    process = start_python(f"""
import sys, onepass
assert not {{"paddle", "torch"}} & set(sys.modules)
sys.modules["torch"] = None  # As if it were not installed. Paddle itself imports it if it can.
import paddle
before = dict(vars(paddle.nn.functional))
{example}
assert vars(paddle.nn.functional) == before
print(*out.shape, *q.grad.shape)
""")
    assert output_of(process) == "2 128 8 128 2 128 8 192"
