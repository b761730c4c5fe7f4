"""Running a prebuilt export as a machine without build tools would."""

import json
import os
import subprocess
import sys

import torch

from tests.helpers.unprivileged import drop_capabilities

BARE = """
import json, os, sys, warnings
import torch
sys.modules.update(dict.fromkeys(["autotune", "setuptools", "torch.utils.cpp_extension"]))
warnings.simplefilter("error", UserWarning)
arguments, state, inputs, wanted = torch.load(sys.argv[2])
effects = []

def watch(event, given):
    is_write = event == "open" and not isinstance(given[0], int) and given[2] & (os.O_WRONLY | os.O_RDWR)
    if is_write or event in ("os.mkdir", "subprocess.Popen", "os.system"):
        effects.append(f"{event} {given[0]}")

sys.addaudithook(watch)
namespace = {}
exec(open(sys.argv[1], encoding="utf-8").read(), namespace)
model = namespace["ModelNew"](*arguments).to(wanted.device)
model.load_state_dict(state)
for _ in range(3):
    with torch.set_grad_enabled("PASSES" in namespace):
        result = model(*inputs)
    torch.testing.assert_close(result, wanted, atol=1e-2, rtol=1e-2)
if result.requires_grad:
    result.sum().backward()
    assert namespace["PASSES"].backward.programs
assert "torch._dynamo" not in sys.modules
print(json.dumps([[bool(each.path) for each in namespace["PREBUILT"][0].found.values()], effects]))
"""


def binaries_run_bare(path, model, arguments, inputs, folder):
    """How many it loads with torch alone, an empty PATH and a home that it cannot write to."""
    with torch.no_grad():
        torch.save((arguments, model.state_dict(), inputs, model(*inputs)), folder / "case.pt")
    (home := folder / "home").mkdir(0o500, exist_ok=True)
    kept = {name: value for name, value in os.environ.items() if name in ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")}
    done = subprocess.run(
        [sys.executable, "-I", "-B", "-c", BARE, path, folder / "case.pt"],
        env={"PATH": "", "HOME": str(home), "TMPDIR": str(home), **kept},
        cwd=home,
        preexec_fn=drop_capabilities,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    loaded, effects = json.loads(done.stdout)
    assert all(loaded) and not effects and not any(home.iterdir())
    return len(loaded)
