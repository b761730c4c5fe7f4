"""Tuning the `#define`s and `constexpr`s of a submission that someone else wrote."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.digest import digest
from autotune.errors import InputError
from autotune.frontend.problem.source import read_python
from autotune.fusion.parts import Part
from autotune.fusion.space import Config, Knob, Space, Variant
from autotune.fusion.stage import Stage
from autotune.measure.build.pool import Job
from autotune.measure.build.result import Build
from autotune.measure.client import WorkerClient
from autotune.measure.results import ACCURACY, ModelResult, TrialResult
from autotune.options import Options
from autotune.search.builds import Builds
from autotune.search.known import Workload
from autotune.search.stages import Gated
from autotune.search.store.records import Trial

STAGE = "submission"


def _definitions(name: str) -> re.Pattern[str]:
    """Matches a constant's value as group 2, after group 1. The code sits in Python strings, so a backslash ends it."""
    define = rf"#[ \t]*define[ \t]+{name}[ \t]+(?=\S)"
    constexpr = rf"\bconstexpr\b[^;{{}}]*?\b{name}\s*=(?!=)\s*"
    value = r"""(?:\((?:[^()\n]|\([^()\n]*\))*\)|(?!//|/\*)[^,;()\n\\"'])+?(?=[ \t]*(?:$|[,;\\"']|//|/\*))"""
    return re.compile(rf"({define}|{constexpr})({value})", re.MULTILINE)


def with_constants(text: str, config: Config) -> str:
    for name, value in config.items():
        text = _definitions(name).sub(rf"\g<1>{value}".replace("\n", " "), text)
    return text


def constant_knobs(text: str, path: Path, values: Mapping[str, Sequence[Any]]) -> tuple[Knob, ...]:
    """A knob for each named constant. The file's value is the default, where it is among those given."""
    if not values:
        raise InputError("--submission needs the constants to tune, as in --knob VPT=1,2,4,8.")
    knobs = []
    for name, options in values.items():
        found = _definitions(re.escape(name)).search(text)
        if found is None:
            words = re.findall(r"#[ \t]*define[ \t]+(\w+)[ \t]|\b(\w+)\s*=", text)
            known = dict.fromkeys(word for pair in words for word in pair if word and _definitions(word).search(text))
            raise InputError(f"{path} has no #define or constexpr {name}. It has: {', '.join(known) or 'none'}.")
        knobs.append(Knob(name, tuple(options), next((v for v in options if str(v) == found[2]), options[0])))
    return tuple(knobs)


class Constants:
    """A submission as a search's subject, with the methods of Stages.

    Each configuration builds in a folder of its own under `folder`, and runs in a fresh worker.
    """

    plan, template, library_ops, pytorch_competes = None, None, (), False

    def __init__(self, name: str, options: Options, conditions: Mapping[str, Any], folder: Path) -> None:
        self.name, self.options, self._folder = name, options, folder
        self._path = Path(options.submission or "")
        self._text = read_python(self._path)
        self.spaces = {STAGE: Space((Variant(constant_knobs(self._text, self._path, options.knobs)),))}
        templates = {STAGE: digest(self._text, sorted(options.knobs))}
        self.conditions = {**conditions, **options.gate_conditions, "own_code": "--submission", "templates": templates}
        self.keys = {STAGE: f"{STAGE}-{digest(sorted(self.conditions.items()))}"}  # its one stage is the whole model
        self.own_stages: dict[str, Stage] = {}
        self.workloads: dict[str, Workload] = {}

    def job(self, stage: str, config: Config) -> Job:
        folder = self._folder / digest(sorted(config.items()))
        return "import_submission", with_constants(self._text, config), str(folder)

    def profile(self, client: WorkerClient) -> list[Part]:
        return []  # its one stage is the whole model

    def measure(
        self, client: WorkerClient, stage: str, config: Config, build: Build, best_ms: float | None
    ) -> TrialResult:
        return self._gate_config(client, config, build, whole_gate=False).verdict

    def retime(self, client: WorkerClient, builds: Builds, stage: str, configs: Sequence[Config]) -> list[float] | None:
        built = zip(configs, builds.all(self.job(stage, config) for config in configs), strict=True)
        results = [self._gate_config(client, config, build, whole_gate=False) for config, build in built]
        times = [result.verdict.ms for result in results if result.verdict.ms is not None]
        return [*times, results[-1].eager_ms or 0.0] if len(times) == len(configs) else None

    def gate(self, client: WorkerClient, builds: Builds, choice: Mapping[str, Trial], **how: bool) -> Gated:
        config = choice[STAGE].config
        result = self._gate_config(client, config, builds.start(self.job(STAGE, config)).result(), **how)
        text = with_constants(self._text, config)
        if self.conditions["device_type"] == "cpu":
            text = f"{text.rstrip()}\n\n# NOT TUNED ON A GPU: autotune chose its constants on the host.\n"
        if self.options.gate == ACCURACY:
            text = f"{text.rstrip()}\n\n# Gate: accuracy. With these constants it may miss KernelBench's tolerance.\n"
        return Gated(result, text, {})

    def _gate_config(self, client: WorkerClient, config: Config, build: Build, **how: Any) -> ModelResult:
        if build.library is None:
            return ModelResult(TrialResult.of_failed(build))
        client.restart()
        return client.gate(with_constants(self._text, config), self._path, extensions=build.library, **how)
