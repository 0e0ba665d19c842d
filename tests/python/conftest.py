import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from support import missing_cuda

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores.


def pytest_addoption(parser):
    parser.addoption(
        "--real-inputs",
        type=Path,
        default=os.environ.get("ONEPASS_REAL_INPUTS"),
        help="a file from `python -m bench.capture`, used instead of downloading the model",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and missing_cuda():
        pytest.skip(missing_cuda())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], scope="session")
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
