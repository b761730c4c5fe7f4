"""What a study knows of the same model's layers at other sizes."""

from autotune.fusion.parts import Part, parts_of
from autotune.fusion.space import Config
from autotune.search.known import carried_over
from autotune.search.live import LiveStages
from autotune.search.store.rows import Storage
from autotune.search.store.trials import read_runs


def inherited_configs(storage: Storage, subject: LiveStages) -> dict[str, list[Config]]:
    """For each stage whose layer has been tuned before, the best of the latest search, if that had a choice."""
    same = {name: subject.conditions[name] for name in ("live", "device")}
    best: dict[object, list[Config]] = {}
    for run in read_runs(storage, lambda conditions: same.items() <= conditions.items()):
        is_other = run.conditions["problem"] != subject.conditions["problem"]
        for part in run.parts if is_other else ():
            if passed := run.passed(part.name):
                best.setdefault(_layer_of(part), [trial.config for trial in passed[:-1][:1]])
    found = {}
    for part in (each for each in parts_of(subject.plan.tuned) if each.name not in subject.own_stages):
        if (configs := best.get(_layer_of(part))) is not None:
            carried = (carried_over(config, space := subject.spaces[part.name]) for config in configs)
            found[part.name] = [config for config in carried if config and config in space]
    return found


def _layer_of(part: Part) -> object:
    return part.template, part.modules[0], part.line
