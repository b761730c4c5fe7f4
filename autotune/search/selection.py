"""Choosing the winner: fresh timings of the fastest trials, then the whole gate on the whole model."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from autotune.codegen.cuda import Candidate
from autotune.codegen.program import Program, with_untuned
from autotune.codegen.submission import submission_text, with_header
from autotune.errors import InputError
from autotune.measure.client import WorkerClient
from autotune.measure.results import TIE, Cause, ModelResult, TrialResult, is_hopeless
from autotune.search.header import header
from autotune.search.session import Session
from autotune.search.store.records import Run, StageResult, Trial, Winner

FINALISTS, RESERVES = 5, 7

Choice = Mapping[str, Trial]


@dataclass(frozen=True)
class _Ranking:
    contenders: list[Trial]  # best first
    ms: dict[int, float]
    eager_ms: float | None
    fastest: Trial | None


class Selection:
    def __init__(self, session: Session, run: Run) -> None:
        self._session, self._run, self._client = session, run, session.rig.client
        self._judged: dict[frozenset[int], tuple[ModelResult, str]] = {}

    def winner(self) -> Winner:
        return self._session.rig.on_one_device(self._winner)

    def _winner(self, client: WorkerClient) -> Winner:
        session, self._client, self._judged = self._session, client, {}
        rankings = {name: self._rank(name) for name in session.plan.stages}
        choice = {name: ranking.contenders[0] for name, ranking in rankings.items() if ranking.contenders}
        rejected: dict[int, str] = {}
        if choice and not self._judge(choice)[0].verdict.passed:
            # One stage at a time, so that a failure has one owner; the next best takes its place.
            choice = {}
            for name, ranking in rankings.items():
                for trial in ranking.contenders:
                    verdict = self._judge({**choice, name: trial})[0].verdict
                    if verdict.passed:
                        choice[name] = trial
                        break
                    rejected[trial.number] = verdict.detail

        stages = []
        for name, ranking in rankings.items():
            fastest = choice.get(name) or (None if ranking.contenders else ranking.fastest)
            number = fastest.number if fastest else None
            ms = ranking.ms.get(fastest.number, fastest.verdict.ms) if fastest else None
            stages.append(StageResult(name, number if name in choice else None, number, ms, ranking.eager_ms))
        complete = len(choice) == len(rankings) or (bool(choice) and session.rig.options.library)
        return self._result(choice if complete else {}, stages, rejected)

    def with_trial(self, trial: Trial) -> Winner:
        """The given trial for its stage, whatever its verdict was, and the best so far for the others."""
        run, plan = self._run, self._session.plan
        if run.winner and run.winner.submission:
            chosen = run.winning_trials()
        else:
            chosen = [best for name in plan.stages for best in run.passed(name)[:1]]
        return self._of_trials([*chosen, trial])

    def gated_again(self) -> Winner:
        """The winner's configurations, rendered from the problem and the templates as they are now."""
        trials, spaces = self._run.winning_trials(), self._session.spaces
        if not all(trial.stage in spaces and spaces[trial.stage].takes(trial.config) for trial in trials):
            raise InputError(
                "The stored winner does not fit the problem's stages any more. Run `autotune search` again."
            )
        return self._of_trials(trials)

    def _of_trials(self, trials: Sequence[Trial]) -> Winner:
        choice = {trial.stage: trial for trial in trials}
        numbers = {name: choice[name].number if name in choice else None for name in self._session.plan.stages}
        stages = [StageResult(name, number, number, None, None) for name, number in numbers.items()]
        return self._result(choice, stages, {})

    def _result(self, choice: Choice, stages: Sequence[StageResult], rejected: Mapping[int, str]) -> Winner:
        session = self._session
        judgement, text = self._judge(choice) if choice else (None, None)
        if judgement and judgement.shortfall and self._pytorch_competes:
            text = None
        template = next(
            (
                stage.parameters["custom"].template
                for stage in session.plan.stages.values()
                if "custom" in stage.parameters
            ),
            None,
        )
        return Winner(
            len(self._run.trials),
            session.rig.options.rules,
            stages,
            session.plan.library_ops,
            rejected,
            judgement,
            text,
            self._program(choice).configs if text else {},
            template and asdict(template) | {"path": str(template.path)},
        )

    @property
    def _pytorch_competes(self) -> bool:
        """Whoever brings a template wants that template, however it fares."""
        options = self._session.rig.options
        return options.library and not options.template

    def against_compile(self) -> ModelResult:
        """The run's winner, eager and torch.compile, timed side by side. Raises InputError where that fails."""
        program = self._program({trial.stage: trial for trial in self._run.winning_trials()})
        judgement = self._gate(program.kernels, submission_text(program), whole_gate=False, against_compile=True)
        if not judgement.verdict.passed:
            raise InputError(judgement.verdict.detail)
        return judgement

    def _program(self, choice: Choice) -> Program:
        session = self._session
        configs = with_untuned(session.plan, {name: trial.config for name, trial in choice.items()}, session.target)
        return Program.of(session.plan, configs, session.rig.device.type)

    def _judge(self, choice: Choice) -> tuple[ModelResult, str]:
        """The whole gate on the very text that would ship."""
        key = frozenset(trial.number for trial in choice.values())
        if key not in self._judged:
            session = self._session
            program = self._program(choice)
            judgement = self._gate(program.kernels, text := submission_text(program))
            if judgement.verdict.cause == Cause.MEMORY:
                raise InputError(
                    f"The gate ran out of memory on {session.rig.device.name}; all trials are kept. "
                    "Try a smaller --set."
                )
            self._judged[key] = judgement, with_header(header(session, choice, judgement), text)
        return self._judged[key]

    def _gate(self, candidates: Sequence[Candidate], text: str, **how: Any) -> ModelResult:
        builds = dict(zip((candidate.name for candidate in candidates), self._session.build(candidates), strict=True))
        if failed := [build for build in builds.values() if build.library is None]:
            return ModelResult(TrialResult.of_failed(failed[0]))
        declared = {c.stage.layer: str(c.config["ARITHMETIC"]) for c in candidates if c.stage.layer}
        # A user's template declares nothing, so it is held to the reference's arithmetic at the tuned shape.
        arithmetic = None if self._session.rig.options.template else declared
        return self._client.judge(text, Path("<submission>"), builds, arithmetic=arithmetic, **how)

    def _rank(self, name: str) -> _Ranking:
        session = self._session
        eligible = (trial for trial in self._run.passed(name) if _is_allowed(trial, session))
        passed = list({trial.verdict.binary or trial.number: trial for trial in reversed(list(eligible))}.values())
        passed.sort(key=lambda trial: trial.verdict.ms or 0.0)
        if not passed:
            return _Ranking([], {}, None, None)
        ms = {trial.number: trial.verdict.ms or 0.0 for trial in passed}
        finalists: list[Trial] = []
        # The hopeless stay out, unless the race shows that the best time was a lucky one.
        while joining := [
            trial for trial in passed[len(finalists) : FINALISTS] if not is_hopeless(ms[trial.number], min(ms.values()))
        ]:
            finalists += joining
            candidates = [session.candidate(name, trial.config) for trial in finalists]
            entrants = list(zip(candidates, session.build(candidates), strict=True))
            times = self._client.race(session.plan, entrants)
            ms |= dict(zip((trial.number for trial in finalists), times or [], strict=False))
        eager_ms = times[-1] if times and session.rig.device.is_gpu else None
        reserves = _reserves(passed[len(finalists) :], FINALISTS + RESERVES - len(finalists))
        contenders = sorted(finalists, key=lambda trial: ms[trial.number]) + reserves
        fastest = contenders[0]
        if eager_ms is not None and self._pytorch_competes:
            contenders = [trial for trial in contenders if ms[trial.number] <= TIE * eager_ms]
        return _Ranking(contenders, ms, eager_ms, fastest)


def _is_allowed(trial: Trial, session: Session) -> bool:
    options = session.rig.options
    if not options.split and "split_bf16" in trial.config.values():
        return False
    as_asked = all(value in options.knobs.get(name, [value]) for name, value in trial.config.items())
    return as_asked or trial.config in session.spaces[trial.stage]


def _reserves(rest: Sequence[Trial], count: int) -> list[Trial]:
    """What fails one finalist often fails all of its kind, so the best of each other kind is among them."""

    def kind(trial: Trial) -> tuple[object, ...]:
        return trial.config.get("VARIANT"), trial.config.get("ARITHMETIC")

    leaders = {kind(trial): trial.number for trial in reversed(rest)}
    return [trial for rank, trial in enumerate(rest) if rank < count - len(leaders) or trial.number in leaders.values()]
