"""plan and new."""

import contextlib
from dataclasses import replace
from pathlib import Path

from autotune.api.arguments import checked
from autotune.codegen.starter import starter
from autotune.errors import InputError
from autotune.frontend.custom.stage import with_template
from autotune.frontend.custom.template import Template
from autotune.frontend.problem.source import Problem
from autotune.fusion.space import Target
from autotune.fusion.stage import PRODUCTS
from autotune.kernels.families import space_of
from autotune.options import Options
from autotune.report import files, summaries
from autotune.report.files import DEFAULTS, PathLike, Settings, write
from autotune.report.summaries import Report
from autotune.search.knobs import with_knobs
from autotune.search.problem import PLANNER, plan_in_child
from autotune.search.store.location import name_of
from autotune.workers.calls import call_users_code
from autotune.workers.remote import ForkServer, Remote


@checked
def make_plan(
    problem: PathLike | None = None,
    *,
    study: PathLike | None = None,
    model: str | None = None,
    settings: Settings = None,
    options: Options = DEFAULTS,
) -> Report:
    """Plans a problem at its full size, unless the device is "cpu". Needs no GPU and allocates no input.

    With no problem, it gives the stored plans of the study's live models.
    """
    files.require_one_subject(problem, model)
    if problem is None:
        runs, location = files.live_runs(study, model, options)
        return {"models": [summaries.of_run(run, location) for run in runs]}
    source = options.problem(problem, settings)
    template = Template.read(Path(options.template), options.knobs) if options.template else None
    plan = plan_in_child(source, for_host=options.device_type == "cpu")
    plan = with_template(plan, template) if template else plan
    exact = Target(split=options.split)
    products = replace(exact, reference_arithmetic="tf32_even") if options.tf32 else exact
    spaces = {
        name: space_of(stage, products if stage.layer == PRODUCTS else exact) for name, stage in plan.stages.items()
    }
    location, runs, warnings = files.study_location(source, study, options), [], []
    try:
        if not isinstance(location, Path) or location.exists():
            runs = files.runs_of(source, files.runs_in(location), options)
    except InputError as error:  # a plan needs no study
        warnings.append(str(error))
    report = summaries.of_plan(plan, with_knobs(spaces, options.knobs), runs)
    return report | {"study": name_of(location), "warnings": warnings}


@checked
def new(problem: PathLike, output: PathLike | None = None, *, settings: Settings = None) -> Report:
    """Writes a template that is right for the problem, and never over an existing file."""
    source = Problem.read(Path(problem), settings)
    path = Path(output or f"{source.path.stem}.cu.j2")
    if path.is_file() or path.is_dir():
        raise InputError(f"{path} exists, and is left as it was. Name another file with -o.")
    with ForkServer() as fork_server, contextlib.closing(Remote(fork_server, PLANNER)) as planner:
        full, small = (call_users_code(planner, source.path, "plan", source, for_host) for for_host in (False, True))
    # The host's plan takes the sizes that shrink at run time, so its starter serves on both.
    write(path, starter(small if small.constructor_arguments == full.constructor_arguments else full))
    return {"output": str(path)}
