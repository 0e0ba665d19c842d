"""The limits of size. Their cases cap the memory of a process, so they get one of their own."""

import sys

import pytest

from support import pass_in_new_process


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_the_cases():
    pass_in_new_process("limit_cases.py", OMP_NUM_THREADS="2", MALLOC_ARENA_MAX="2")
