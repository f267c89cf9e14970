import sys

import pytest


@pytest.fixture(scope="session")
def cuda_devices():
    """As torch counts them, so that a fault in our own detection fails and does not skip."""
    import torch

    if not (torch.version.cuda and torch.cuda.is_available()):
        pytest.skip(f"needs an NVIDIA GPU, and torch {torch.__version__} sees none")
    return torch.cuda.device_count()


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), "cpu"])
def device(request):
    """The CPU run rehearses a test's body. It says nothing about a GPU."""
    if sys.platform != "linux":
        pytest.skip("ranks need Linux")
    if request.param == "cuda":
        request.getfixturevalue("cuda_devices")
    return request.param


@pytest.fixture
def compare(device, request, capsys):
    """Prints a measured figure beside its reference. On a GPU they must agree within `factor`."""

    def check(what, reference, measured, factor, source="predicted", basis="measured"):
        if device == "cuda" or request.config.get_verbosity() > 0:
            with capsys.disabled():
                figures = f"{source} {reference:.4g}, {basis} {measured:.4g}"
                print(f"\n  {request.node.name} {what}: {figures}", end=" ")
        assert reference > 0 and measured > 0
        return device == "cpu" or 1 / factor < measured / reference < factor

    return check
