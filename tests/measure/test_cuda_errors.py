"""CUDA's errors are never taken for a wrong result, and the fork server never wakes CUDA."""

import contextlib
import os

import pytest
import torch

from autotune.errors import InputError
from autotune.measure.failures import RaisedError, blaming_candidate
from autotune.measure.results import Cause, RejectedError
from autotune.workers.remote import ForkServer, Remote, launch

needs_cudart = pytest.mark.skipif(not torch.version.cuda, reason="no CUDA in torch")


def rejection_of(error):
    with pytest.raises(RejectedError) as caught, blaming_candidate():
        raise error
    return caught.value


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError("unknown error"), Cause.CRASH),
        (torch.AcceleratorError("uncorrectable ECC error encountered"), Cause.CRASH),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), Cause.CRASH),
        (RuntimeError("out of memory"), Cause.MEMORY),
        (torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be reported late"), Cause.MEMORY),
        (RuntimeError("the input is smaller than the window"), Cause.WRONG),
        pytest.param(RuntimeError("invalid argument"), Cause.LAUNCH, marks=needs_cudart),
        pytest.param(
            RuntimeError("no kernel image is available for execution on the device"), Cause.LAUNCH, marks=needs_cudart
        ),
    ],
)
def test_an_error_gets_its_cause(error, cause):
    assert rejection_of(error).cause == cause


def test_a_driver_that_is_older_than_the_toolkit_is_no_fault_of_a_kernel():
    with pytest.raises(InputError, match="Update the driver"), blaming_candidate():
        raise RuntimeError("CUDA driver version is insufficient for CUDA runtime version")


def test_any_error_is_a_crash_once_the_context_is_lost(monkeypatch):
    """A crash is what makes the coordinator start another worker, and what the gate takes for no refusal."""

    def synchronize():
        raise torch.AcceleratorError("CUDA error: hardware stack error")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    rejection = rejection_of(RuntimeError("hardware stack error"))
    assert rejection.cause == Cause.CRASH and not isinstance(rejection, RaisedError)


# As a CUDA build of torch, whose questions to the driver are noted where a child inherits them.
NOTING = """import os, torch
torch.cuda._is_compiled, torch.version.cuda = lambda: True, "13.0"
torch._C._cuda_getDeviceCount = lambda: os.environ.update(CUDA_WAS_ASKED="yes") or 1
"""


class Environment:
    def get(self, *names):
        return [os.environ.get(name) for name in names]


@pytest.mark.slow
def test_the_fork_server_leaves_cuda_asleep_for_a_mig_device(monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-0f3a")
    monkeypatch.setattr(
        ForkServer, "_launch", lambda _, control: launch("autotune.workers.fork_server", control, NOTING)
    )
    with ForkServer() as fork_server, contextlib.closing(Remote(fork_server, f"{__name__}:Environment")) as child:
        assert child.call("get", "CUDA_WAS_ASKED", "CUDA_VISIBLE_DEVICES") == [None, "MIG-0f3a"]
    assert "No CUDA runtime" not in capfd.readouterr().err
