"""Choosing the winner: fresh timings of the fastest trials, then the whole gate on the whole model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.errors import InputError, NoKernelError
from autotune.measure.client import WorkerClient
from autotune.measure.results import TIE, Cause, is_hopeless
from autotune.search.builds import Builds
from autotune.search.clients import Clients
from autotune.search.constants import Constants
from autotune.search.known import carried_over, likeness
from autotune.search.stages import Gated, Stages
from autotune.search.store.records import Run, StageResult, Trial, Winner

RETIMED, RESERVES = 5, 7  # a stage's fastest trials, and those that stand in where they fail the whole gate
MOST_GATED = 24  # whole models, after which no more halves are tried: an unsteady one fails with nearly any kernel

Choice = Mapping[str, Trial]  # by stage


@dataclass(frozen=True)
class _Ranking:
    contenders: list[Trial]  # best first
    ms: dict[int, float]
    eager_ms: float | None
    fastest: Trial | None


class Selection:
    """Makes winners of a run's trials. It stores nothing."""

    def __init__(self, subject: Stages[Any] | Constants, run: Run, clients: Clients, builds: Builds) -> None:
        self._subject, self._run, self._clients, self._builds = subject, run, clients, builds
        self._client = clients.first
        self._gated: dict[frozenset[int], Gated] = {}

    def winner(self) -> Winner:
        return self._clients.on_one_device(self._best)

    def with_trial(self, number: int) -> Winner:
        """The given trial for its stage, whatever its verdict was, and the best so far for the others."""
        run = self._run
        if (trial := run.trial(number)) is None:
            raise InputError(f"There is no finished trial {number}; `autotune show` lists the best ones.")
        others = run.winning_trials() or [best for name in self._subject.spaces for best in run.passed(name)[:1]]
        return self._of_choice({each.stage: each for each in (*others, trial)}, f"Trial {number} fails")

    def gated_again(self) -> Winner:
        """The stored winner's configurations, carried over to the stages and the knobs that there are now."""
        choice = {}
        for name, old in self._counterparts().items():
            trial = None if old.trial is None else self._run.trial(old.trial)
            if trial and (config := carried_over(trial.config, self._subject.spaces[name])):
                choice[name] = replace(trial, stage=name, config=config)
        if not self._is_complete(choice):
            raise InputError(
                "The stored winner does not fit the problem's stages any more. Run `autotune search` again."
            )
        return self._of_choice(choice, "The stored winner fails now", " Run `autotune search` again.")

    def _best(self, client: WorkerClient) -> Winner:
        self._client, self._gated = client, {}
        rankings = {name: self._rank(name) for name in self._subject.spaces}
        waiting = {name: list(ranking.contenders) for name, ranking in rankings.items()}
        rejected: dict[int, str] = {}
        choice = self._joined({}, waiting, rejected)

        stages = []
        for name, ranking in rankings.items():
            fastest = choice.get(name) or (None if ranking.contenders else ranking.fastest)
            number, ms = (fastest.number, ranking.ms[fastest.number]) if fastest else (None, None)
            stages.append(StageResult(name, number if name in choice else None, number, ms, ranking.eager_ms))
        return self._winner(choice if self._is_complete(choice) else {}, stages, rejected)

    def _joined(self, passed: Choice, waiting: Mapping[str, list[Trial]], rejected: dict[int, str]) -> Choice:
        """A choice that has passed, with the first trial of each waiting stage that passes the whole gate beside it.

        The audit says which stages fail. Where it finds none, halves are tried, the more exact one first.
        """
        while names := [name for name, trials in waiting.items() if trials]:
            choice = {**passed, **{name: waiting[name][0] for name in names}}
            if (result := self._gate(choice).result).verdict.passed:
                return choice
            failed = {name: result.failed_stages[name] for name in names if name in result.failed_stages}
            if len(names) == 1:
                failed = {names[0]: result.verdict.detail}
            for name, reason in failed.items():
                rejected[waiting[name].pop(0).number] = reason
            if not failed:
                names.sort(key=lambda name: result.stage_errors.get(name, 0.0))
                for half in (names[: len(names) // 2], names[len(names) // 2 :]):
                    if len(self._gated) < MOST_GATED:
                        passed = self._joined(passed, {name: waiting[name] for name in half}, rejected)
                    else:
                        rejected |= {waiting[name][0].number: result.verdict.detail for name in half}
                break
        return passed

    def _is_complete(self, choice: Choice) -> bool:
        return len(choice) == len(self._subject.spaces) or (bool(choice) and self._subject.options.library)

    def _counterparts(self) -> dict[str, StageResult]:
        """The stored winner's stage for each of today's. Their names may differ, and so may what is fused."""
        assert self._run.winner is not None
        old, spaces = self._run.winner.stages, self._subject.spaces
        if len(old) == len(spaces):
            return dict(zip(spaces, old, strict=True))
        configs = {trial.stage: trial.config for trial in self._run.trials}

        def most_alike(position: float, name: str) -> StageResult:
            """The nearest old stage of the same family, which its knobs tell."""
            nearest = sorted(old, key=lambda stage: abs((old.index(stage) + 0.5) / len(old) - position))
            variants = spaces[name].variants
            return max(nearest, key=lambda stage: max(likeness(configs.get(stage.name, {}), v) for v in variants) > 0.5)

        return {name: most_alike((at + 0.5) / len(spaces), name) for at, name in enumerate(spaces)}

    def _of_choice(self, choice: Choice, failure: str, advice: str = "") -> Winner:
        if not (verdict := self._gate(choice).result.verdict).passed:
            raise NoKernelError(f"{failure} ({verdict.cause}): {verdict.detail}{advice}")
        numbers = {name: choice[name].number if name in choice else None for name in self._subject.spaces}
        return self._winner(choice, [StageResult(name, at, at, None, None) for name, at in numbers.items()], {})

    def _winner(self, choice: Choice, stages: Sequence[StageResult], rejected: Mapping[int, str]) -> Winner:
        subject = self._subject
        winner = Winner(len(self._run.trials), subject.options.rules, stages, subject.library_ops, rejected, None, None)
        if template := subject.template:
            winner = replace(winner, template=template.stored())
        if not choice:
            return winner
        result, text, kernels = self._gate(choice)
        if result.shortfall and subject.pytorch_competes and subject.own_stages.keys().isdisjoint(choice):
            return replace(winner, result=result)
        return replace(winner, result=result, submission=text, kernels=kernels)

    def _gate(self, choice: Choice) -> Gated:
        key = frozenset(trial.number for trial in choice.values())
        if key not in self._gated:
            self._gated[key] = self._subject.gate(self._client, self._builds, choice)
        if self._gated[key].result.verdict.cause == Cause.MEMORY:
            device = self._subject.conditions["device"]
            raise InputError(f"The gate ran out of memory on {device}; all trials are kept. Try a smaller --set.")
        return self._gated[key]

    def _rank(self, name: str) -> _Ranking:
        allowed = list(filter(self._is_allowed, self._run.passed(name)))
        passed = list({trial.verdict.binary or trial.number: trial for trial in reversed(allowed)}.values())
        passed.sort(key=lambda trial: trial.verdict.ms or 0.0)
        if not passed:
            return _Ranking([], {}, None, None)
        ms = {trial.number: trial.verdict.ms or 0.0 for trial in passed}
        retimed: list[Trial] = []
        # The hopeless stay out, unless the new timings show that the best time was a lucky one.
        while joining := [t for t in passed[len(retimed) : RETIMED] if not is_hopeless(ms[t.number], min(ms.values()))]:
            retimed += joining
            times = self._subject.retime(self._client, self._builds, name, [trial.config for trial in retimed])
            ms |= dict(zip((trial.number for trial in retimed), times or [], strict=False))
        eager_ms = times[-1] if times and self._run.on_gpu else None
        reserves = _reserves(passed[len(retimed) :], RETIMED + RESERVES - len(retimed))
        contenders = sorted(retimed, key=lambda trial: ms[trial.number]) + reserves
        fastest = contenders[0]
        may_lose = self._subject.pytorch_competes and name not in self._subject.own_stages
        if eager_ms is not None and isinstance(self._subject, Stages) and may_lose:
            bound = TIE * eager_ms + self._subject.library_overhead_ms(name)
            contenders = [trial for trial in contenders if ms[trial.number] <= bound]
        return _Ranking(contenders, ms, eager_ms, fastest)

    def _is_allowed(self, trial: Trial) -> bool:
        """Whether a trial may win. It may be from another search, with other --knob values or other constraints."""
        options, space = self._subject.options, self._subject.spaces[trial.stage]
        if not options.split and "split_bf16" in trial.config.values():
            return False
        as_asked = all(value in options.knobs.get(name, [value]) for name, value in trial.config.items())
        return trial.config in space or (as_asked and space.takes(trial.config))


def _reserves(rest: Sequence[Trial], count: int) -> list[Trial]:
    """The fastest of the rest, with the best of each kind among them: what fails one trial often fails its kind."""

    def kind(trial: Trial) -> tuple[object, ...]:
        return trial.config.get("VARIANT"), trial.config.get("ARITHMETIC")

    leaders = {kind(trial): trial.number for trial in reversed(rest)}
    return [trial for rank, trial in enumerate(rest) if rank < count - len(leaders) or trial.number in leaders.values()]
