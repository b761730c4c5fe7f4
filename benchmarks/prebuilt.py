"""Times how long a prebuilt export takes to load, and gates it with no build tool in reach.

    PYTHONPATH=. python benchmarks/prebuilt.py problems/87.py --arch 80 [--python OTHER/bin/python] [--set batch_size=8]

It searches, and exports a submission and a module. Each then runs in a new process with an empty PATH, no autotune and
a read-only home. The time is from reading the file to the end of its first call, once torch and the device are up.
Options that it does not know go to the commands.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tests.helpers.unprivileged import drop_capabilities

BARE = """
import sys, time, warnings
import torch
sys.modules.update(dict.fromkeys(["autotune", "setuptools"]))
warnings.filterwarnings("error", "ModelNew")
path, problem_path, device, settings = sys.argv[1:]
exec(open(problem_path).read() + "\\n" + settings, problem := {})
reference = problem["Model"](*problem["get_init_inputs"]()).to(device)
inputs = [each.to(device) for each in problem["get_inputs"]()]
torch.set_grad_enabled(False)
wanted, wait = reference(*inputs), torch.cuda.synchronize if device != "cpu" else lambda: None
wait()
start = time.perf_counter()
exec(open(path, encoding="utf-8").read(), export := {})
model = export["ModelNew"](*problem["get_init_inputs"]()).to(device)
model.load_state_dict(reference.state_dict())
result = model(*inputs)
wait()
seconds = time.perf_counter() - start
found = export["PREBUILT"][0].found.values()
assert found and all(each.path for each in found)
print(f"{seconds:.3f} s under torch {torch.__version__}, at most {(result - wanted).abs().max():.1e} from PyTorch")
"""


def autotune(*arguments: object, **environment: str) -> Any:
    command = [sys.executable, "-m", "autotune", *map(str, arguments), "--json"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problem", type=Path)
    parser.add_argument("--folder", type=Path, default=Path("studies/prebuilt"), help="for the study and the files")
    parser.add_argument("--trials", default=2)
    parser.add_argument("--arch", action="append", default=[])
    parser.add_argument("--python", default=sys.executable, help="of the environment that loads the files")
    given, others = parser.parse_known_args()
    folder, problem = given.folder.absolute(), given.problem.absolute()
    (home := folder / "home").mkdir(0o500, parents=True, exist_ok=True)
    run = [problem, *others, "--study", folder / "study.db", "--no-library"]
    found = autotune("search", *run, "--trials", given.trials)
    print(found["device"], found["best"], flush=True)
    settings = "\n".join(f"{name} = {value}" for name, value in found["conditions"]["settings"].items())

    files = {format: folder / f"{format}.py" for format in ("submission", "module")}
    export = ["export", *run, "--prebuilt", *(f"--arch={arch}" for arch in given.arch)]
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda format: autotune(*export, "--format", format, "-o", files[format]), files))
    for (format, path), report in zip(files.items(), reports, strict=True):
        print(f"{format}: {path.stat().st_size / 1e3:.0f} kB, {report['prebuilt']}", flush=True)
        driver = {name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"}}
        subprocess.run(
            [given.python, "-I", "-B", "-c", BARE, path, problem, "cuda" if found["on_gpu"] else "cpu", settings],
            env={"PATH": "", "HOME": str(home), "TMPDIR": str(home), **driver},
            preexec_fn=drop_capabilities,
            check=True,
        )
    verdict = autotune("eval", problem, files["submission"], *others, PATH="", CXX="none", CUDA_HOME=str(home))
    print(f"The gate accepts the submission, with: {'; '.join(verdict['checks'])}.", *verdict["notes"])


if __name__ == "__main__":
    main()
