"""A live graph as a search's subject."""

from collections.abc import Mapping
from pathlib import Path

from autotune.codegen.live import live_text
from autotune.digest import digest
from autotune.frontend.live.plan import LivePlan
from autotune.fusion.space import Config
from autotune.measure.build.result import Build
from autotune.measure.client import WorkerClient
from autotune.measure.results import ModelResult, TrialResult
from autotune.measure.tour import audit_tour
from autotune.runtime.live.native import LAUNCHER_NAME
from autotune.search.builds import Builds
from autotune.search.stages import Gated, Stages
from autotune.search.store.records import Trial, Winner


class LiveStages(Stages[LivePlan]):
    def plan_digest(self) -> str:
        return digest([stage.key for stage in self.plan.tuned.stages], live_text(self.plan, []))

    def renders(self, winner: Winner) -> bool:
        return live_text(self.plan, list(winner.kernels)) == winner.submission

    def built(self, builds: Builds, configs: Mapping[str, Config]) -> dict[str, Build]:
        """All that a program with these kernels loads."""
        jobs = {name: self.job(name, config) for name, config in configs.items()}
        jobs |= {LAUNCHER_NAME: self.launcher_job()} if configs else {}
        return dict(zip(jobs, builds.all(jobs.values()), strict=True))

    def gate(self, client: WorkerClient, builds: Builds, choice: Mapping[str, Trial], **how: bool) -> Gated:
        configs = {name: trial.config for name, trial in choice.items()}
        text, built = live_text(self.plan, list(configs)), self.built(builds, configs)
        if failed := [build for build in built.values() if build.library is None]:
            return Gated(ModelResult(TrialResult.of_failed(failed[0])), text, configs)
        kernels = [client.kernel(self._candidate(name, config), built[name]) for name, config in configs.items()]
        tour = audit_tour(self.plan.tuned)
        result = client.gate(text, Path("<program>"), built, audit=tour, kernels=kernels, may_replay=True)
        if self.plan.live.can_replay and not (result.verdict.passed or result.failed_stages):
            # An operation of PyTorch's may be one that cannot be captured.
            result = client.gate(text, Path("<program>"), built, audit=tour, kernels=kernels, may_replay=False)
        return Gated(result, text, configs)
