import os
from importlib.util import find_spec

import pytest
import torch

# Read by Triton when the kernels are defined, so it must be set before they are imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from hypothesis import settings

settings.register_profile("polia", derandomize=True, deadline=None, database=None)
settings.load_profile("polia")


def pytest_collection_modifyitems(items):
    for marker, present, need in (
        ("gpu", torch.cuda.is_available(), "a CUDA device"),
        ("vllm", find_spec("vllm"), "vLLM"),
    ):
        for item in items:
            if item.get_closest_marker(marker) and not present:
                item.add_marker(pytest.mark.skip(reason=f"needs {need}"))


def pytest_configure(config):
    # A fast path that gave way to its twin would otherwise pass its tests unseen.
    config.addinivalue_line("filterwarnings", "error:polia.*a slower route is taken")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    # So that fp32 means fp32 in a GPU's convolutions too.
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["torch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def row_device(request, monkeypatch):
    """A device for each way that the row step runs. The interpreter runs the real Triton kernels on the CPU."""
    if request.param == "interpreter":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("the kernels run compiled on this machine")
        from polia_kernels import head, rows_triton

        monkeypatch.setattr(head, "rows_torch", rows_triton)
        # Small enough that a test's vocabulary takes several blocks.
        monkeypatch.setattr(rows_triton, "_BLOCK", 64)
    return torch.device("cuda" if request.param == "cuda" else "cpu")
