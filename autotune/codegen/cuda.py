"""Rendering a stage's CUDA."""

import traceback
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import jinja2

from autotune.digest import digest
from autotune.errors import InputError
from autotune.frontend.problem.source import describe_error
from autotune.fusion.space import Config
from autotune.fusion.stage import Stage
from autotune.ir.pointwise import HALF_TYPES, STORAGE_TYPES
from autotune.kernels.families import TEMPLATES, families

_PLATFORM_HEADERS = {"cuda": ["cuda_headers.h", "cuda.cuh"], "cpu": ["host.h", "host_pipeline.h"]}


@dataclass(frozen=True)
class Candidate:
    name: str
    stage: Stage
    config: Config

    @property
    def function(self) -> str:
        return f"run_{self.name}"

    @cached_property
    def body(self) -> str:
        stage = self.stage
        name, variables = f"{stage.template}/kernel.cu.j2", families()[stage.template].variables(stage, self.config)
        try:
            template = environment().get_template(name)
            usual = {"fields": argument_fields(stage), "element": STORAGE_TYPES[stage.dtype]}
            return template.render(usual, **stage.parameters, **variables)
        except jinja2.TemplateError as error:
            # Jinja rewrites the traceback so that its frames are lines of templates.
            files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
            culprit = next((file for file in reversed(files) if file.endswith((".j2", ".cuh"))), TEMPLATES / name)
            raise InputError(describe_error(error, Path(culprit))) from None

    def source(self, device_type: str) -> str:
        return prelude(device_type) + self.body


@cache
def prelude(device_type: str) -> str:
    """What comes before every stage's own CUDA."""
    return platform_header(device_type) + shared_header("common.cuh")


def platform_header(device_type: str) -> str:
    return "".join(map(shared_header, _PLATFORM_HEADERS[device_type]))


def shared_header(name: str) -> str:
    return (TEMPLATES / "include" / name).read_text(encoding="utf-8-sig") + "\n"


def launcher_source() -> str:
    return (TEMPLATES / "launcher.cpp").read_text(encoding="utf-8-sig")


def template_digest(family: str) -> str:
    """A digest of a family's CUDA alone: a knob that gains a value does not outdate a timing."""
    paths = [path for folder in (family, "include") for path in sorted((TEMPLATES / folder).rglob("*"))]
    return digest(
        [
            path.read_text(encoding="utf-8-sig")
            for path in paths
            if path.name.endswith((".cu.j2", ".cuh", ".h", "macros.j2", "passes.j2"))
        ]
    )


def argument_fields(stage: Stage) -> list[str]:
    """The fields of `Arguments`, in the order in which `launch_code` hands them over."""
    tensors = [
        f"{'' if name in (*stage.updated, *stage.outputs) else 'const '}{STORAGE_TYPES[value.dtype or '']}* {name}"
        for name, value in {**stage.inputs, **stage.outputs}.items()
    ]
    return [*tensors, *(f"int64_t {name}" for name in (*stage.sizes, *stage.flags)), "void* workspace"]


@cache
def environment() -> jinja2.Environment:
    found = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES, encoding="utf-8-sig"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    found.tests["half"] = HALF_TYPES.__contains__  # of a C++ type
    return found
