import gc
import os
import re
import shutil
import sysconfig
from pathlib import Path

import pytest
import torch
from hypothesis.internal.conjecture import providers

from autotune.codegen.cuda import shared_header
from autotune.kernels.families import families
from tests.helpers.sandbox import Sandbox, WarmCommand

# Hypothesis mixes in the literals of whichever of our modules are loaded, so even with a seed its examples would
# change with any edit, and with the tests that a worker happened to run before.
providers.is_local_module_file = lambda path: False


def pytest_addoption(parser):
    parser.addoption(
        "--without-families",
        metavar="NAME,...|all",
        help="switch kernel families off in the tests' process: every test of theirs should then fail",
    )


def pytest_configure(config):
    if given := config.getoption("--without-families"):
        names = set(families() if given == "all" else given.split(","))
        if unknown := names - families().keys():
            raise pytest.UsageError(f"No family is called {min(unknown)!r}. There are: {', '.join(families())}.")
        for name in names:
            del families()[name]


def pytest_collection_modifyitems(items):
    available = {"gpu": torch.cuda.is_available(), "nvcc": shutil.which("nvcc") is not None}
    for item in items:
        for marker in (name for name, found in available.items() if not found and item.get_closest_marker(name)):
            item.add_marker(pytest.mark.skip(reason=f"no {marker}"))


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["AUTOTUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TORCH_EXTENSIONS_DIR"] = str(tmp_path_factory.mktemp("extensions"))
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    os.environ["OMP_NUM_THREADS"] = "1"  # in children, where the idle threads of each BLAS would spin
    os.environ["COLUMNS"] = "400"  # so that a sentence which a test looks for is on one line
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # in this process only: its comparisons want an exact reference
    WarmCommand.allowed = not torch.cuda.is_available()
    if not torch.cuda.is_available():  # each seed formats three tracebacks, for devices that are not there
        torch.manual_seed = torch.default_generator.manual_seed
    gc.freeze()  # or each full collection walks all of torch


@pytest.fixture(scope="session", autouse=True)
def quick_host_builds(tmp_path_factory):
    """Set CXX to build as users do. With a GPU it also links CUDA kernels, and is left alone."""
    if "CXX" not in os.environ and shutil.which("g++") and not torch.cuda.is_available():
        headers = tmp_path_factory.mktemp("headers") / "system.h"
        headers.write_text("".join(re.findall(r"^#include <.*\n", shared_header("host.h"), re.MULTILINE)))
        os.environ.update(CXX=str(Path(__file__).parent / "helpers" / "quick-c++"), QUICK_CXX_HEADERS=str(headers))


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws does not depend on the tests before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def sandbox(tmp_path, device):
    return Sandbox(tmp_path, device)


@pytest.fixture
def host_sandbox(tmp_path):
    return Sandbox(tmp_path, "cpu")
