"""Tuning the `#define`s and `constexpr`s of a submission that someone else wrote."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.digest import digest
from autotune.errors import InputError
from autotune.frontend.problem.source import read_python
from autotune.fusion.space import Config, Knob, Space, Variant
from autotune.measure.build.pool import Job
from autotune.measure.build.result import Build
from autotune.measure.client import WorkerClient
from autotune.measure.results import ModelResult, TrialResult
from autotune.options import Options
from autotune.search.builds import Builds
from autotune.search.clients import Clients
from autotune.search.known import Workload
from autotune.search.store.records import Run, StageResult, Trial, Winner

STAGE = "submission"
GATED, RESERVES = 3, 5  # the fastest trials, and those that stand in where all of them fail the whole gate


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
    """What a search of --submission works on. Each configuration builds in a folder of its own under `folder`."""

    def __init__(self, name: str, options: Options, conditions: Mapping[str, Any], folder: Path) -> None:
        self.name, self.options, self._folder = name, options, folder
        self._path = Path(options.submission or "")
        self.text = read_python(self._path)
        self.spaces = {STAGE: Space((Variant(constant_knobs(self.text, self._path, options.knobs)),))}
        templates = {STAGE: digest(self.text, sorted(options.knobs))}
        self.conditions = {**conditions, "own_code": "--submission", "templates": templates}
        self.keys = {STAGE: f"{STAGE}-{digest(sorted(self.conditions.items()))}"}  # its one stage is the whole model
        self.workloads: dict[str, Workload] = {}

    def job(self, stage: str, config: Config) -> Job:
        folder = self._folder / digest(sorted(config.items()))
        return "import_submission", with_constants(self.text, config), str(folder)

    def measure(
        self, client: WorkerClient, stage: str, config: Config, build: Build, best_ms: float | None
    ) -> TrialResult:
        return self.judge(client, config, build, whole_gate=False).verdict

    def judge(self, client: WorkerClient, config: Config, build: Build, *, whole_gate: bool = True) -> ModelResult:
        """Gates and times a configuration in a fresh worker."""
        if build.library is None:
            return ModelResult(TrialResult.of_failed(build))
        client.start_afresh()
        text = with_constants(self.text, config)
        return client.judge(text, self._path, extensions=build.library, whole_gate=whole_gate)


@dataclass(frozen=True)
class ConstantSelection:
    """Makes winners of a submission's trials."""

    constants: Constants
    run: Run
    clients: Clients
    builds: Builds

    def winner(self) -> Winner:
        passed = [trial for trial in self.run.passed() if trial.config in self.constants.spaces[STAGE]]
        judged = self._judge(passed[:GATED])
        if not any(result.verdict.passed for _, result in judged):
            judged += self._judge(passed[GATED : GATED + RESERVES])
        rejected = {trial.number: result.verdict.detail for trial, result in judged if not result.verdict.passed}
        if accepted := [entry for entry in judged if entry[1].verdict.passed]:
            return self._winner(*min(accepted, key=lambda entry: entry[1].verdict.ms or 0.0), rejected)
        nothing = StageResult(STAGE, None, None, None, None)
        return Winner(len(self.run.trials), self.constants.options.rules, [nothing], [], rejected, None, None)

    def with_trial(self, trial: Trial) -> Winner:
        return self._winner(*self._judge([trial])[0], {})

    def _winner(self, trial: Trial, result: ModelResult, rejected: Mapping[int, str]) -> Winner:
        stage = StageResult(STAGE, trial.number, trial.number, result.verdict.ms, result.eager_ms)
        text = with_constants(self.constants.text, trial.config)
        if self.constants.conditions["device_type"] == "cpu":
            text = f"{text.rstrip()}\n\n# NOT TUNED ON A GPU: autotune chose its constants on the host.\n"
        return Winner(len(self.run.trials), self.constants.options.rules, [stage], [], rejected, result, text)

    def _judge(self, trials: Sequence[Trial]) -> list[tuple[Trial, ModelResult]]:
        constants = self.constants
        built = list(zip(trials, self.builds.all(constants.job(STAGE, each.config) for each in trials), strict=True))
        return self.clients.on_one_device(
            lambda client: [(trial, constants.judge(client, trial.config, build)) for trial, build in built]
        )
