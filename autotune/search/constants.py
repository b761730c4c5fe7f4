"""Tuning the `#define`s and `constexpr`s of a submission that someone else wrote."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.digest import digest
from autotune.errors import InputError
from autotune.frontend.problem.source import read_python
from autotune.fusion.space import Config, Knob, Space, Variant
from autotune.measure.build.pool import BuildPool, Job, build_all
from autotune.measure.build.result import Build
from autotune.measure.client import WorkerClient
from autotune.measure.results import ModelResult, TrialResult
from autotune.search.rig import Rig
from autotune.search.store.records import Run, StageResult, Trial, Winner

STAGE = "submission"
FINALISTS, RESERVES = 3, 5


def _definitions(name: str) -> re.Pattern[str]:
    """Group 1 is all before the value, which is group 2. The code sits in Python strings, so a backslash ends it."""
    define = rf"#[ \t]*define[ \t]+{name}[ \t]+(?=\S)"
    constexpr = rf"\bconstexpr\b[^;{{}}]*?\b{name}\s*=(?!=)\s*"
    value = r"""(?:\((?:[^()\n]|\([^()\n]*\))*\)|(?!//|/\*)[^,;()\n\\"'])+?(?=[ \t]*(?:$|[,;\\"']|//|/\*))"""
    return re.compile(rf"({define}|{constexpr})({value})", re.MULTILINE)


def with_constants(text: str, config: Config) -> str:
    for name, value in config.items():
        text = _definitions(name).sub(rf"\g<1>{value}".replace("\n", " "), text)
    return text


def constant_knobs(text: str, path: Path, values: Mapping[str, Sequence[Any]]) -> tuple[Knob, ...]:
    """The file's own value is the default where it is among those given."""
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


class ConstantTuning:
    """Each configuration builds in a folder of its own under `builds`, and runs in a fresh worker."""

    def __init__(self, rig: Rig, path: Path, builds: Path) -> None:
        self.rig, self._path, self._builds, self._text = rig, path, builds, read_python(path)
        self.spaces = {STAGE: Space((Variant(constant_knobs(self._text, path, rig.options.knobs)),))}
        own = {"own_code": "--submission", "templates": {STAGE: digest(self._text, sorted(rig.options.knobs))}}
        self.conditions = rig.conditions | own

    def pool(self) -> BuildPool[Any]:
        return self.rig.pool(builds_per_process=1)  # a process can import an extension's name only once

    def job(self, stage: str, config: Config) -> Job:
        return "import_submission", with_constants(self._text, config), self._folder(config)

    def measure(
        self, client: WorkerClient, stage: str, config: Config, build: Build, best_ms: float | None
    ) -> TrialResult:
        return self._judge(client, config, build, whole_gate=False).verdict

    def winner(self, run: Run) -> Winner:
        passed = [trial for trial in run.passed() if trial.config in self.spaces[STAGE]]
        judged = self._judge_all(passed[:FINALISTS])
        if not any(judgement.verdict.passed for _, judgement in judged):
            judged += self._judge_all(passed[FINALISTS : FINALISTS + RESERVES])
        rejected = {
            trial.number: judgement.verdict.detail for trial, judgement in judged if not judgement.verdict.passed
        }
        accepted = [entry for entry in judged if entry[1].verdict.passed]
        if not accepted:
            nothing = StageResult(STAGE, None, None, None, None)
            return Winner(len(run.trials), self.rig.options.rules, [nothing], [], rejected, None, None)
        return self._winner(run, *min(accepted, key=lambda entry: entry[1].verdict.ms or 0.0), rejected)

    def with_trial(self, run: Run, trial: Trial) -> Winner:
        return self._winner(run, *self._judge_all([trial])[0], {})

    def _winner(self, run: Run, trial: Trial, judgement: ModelResult, rejected: Mapping[int, str]) -> Winner:
        stage = StageResult(STAGE, trial.number, trial.number, judgement.verdict.ms, judgement.eager_ms)
        text = with_constants(self._text, trial.config)
        if not self.rig.device.is_gpu:
            text = f"{text.rstrip()}\n\n# NOT TUNED ON A GPU: autotune chose its constants on the host.\n"
        return Winner(len(run.trials), self.rig.options.rules, [stage], [], rejected, judgement, text)

    def _judge_all(self, trials: Sequence[Trial]) -> list[tuple[Trial, ModelResult]]:
        with self.pool() as pool:
            builds = build_all(pool, [self.job(STAGE, trial.config) for trial in trials])
        built = list(zip(trials, builds, strict=True))
        return self.rig.on_one_device(
            lambda client: [(t, self._judge(client, t.config, build, whole_gate=True)) for t, build in built]
        )

    def _judge(self, client: WorkerClient, config: Config, build: Build, *, whole_gate: bool) -> ModelResult:
        if build.library is None:
            return ModelResult(TrialResult.of_failed(build))
        client.start_afresh()
        text = with_constants(self._text, config)
        return client.judge(text, self._path, extensions=build.library, whole_gate=whole_gate)

    def _folder(self, config: Config) -> str:
        return str(self._builds / digest(sorted(config.items())))
