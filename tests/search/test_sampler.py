import random

import numpy as np
import optuna
import pytest

from autotune import replay
from autotune.errors import InputError
from autotune.fusion.space import Knob, Space, Variant
from autotune.measure.results import TrialResult
from autotune.options import SAMPLERS, Options
from autotune.search.samplers.by_name import SAMPLER_CLASSES
from autotune.search.samplers.encoding import Encoding
from autotune.search.samplers.surrogate import CAPACITY, Kernel, Pool, Process
from autotune.search.store.file import open_study
from tests.search.test_study import store_of

MIXED = Space(
    (
        Variant(
            (Knob("VARIANT", ("a",), "a"), Knob("X", (1, 2, 3, 4), 2), Knob("SCALE", (0.5, 1.0, 2.5), 0.5)),
            lambda c: c["X"] * c["SCALE"] < 8,
        ),
        Variant((Knob("VARIANT", ("b",), "b"), Knob("X", (4, 8, 16), 8), Knob("LAYOUT", ("row", "col", "z"), "z"))),
    )
)


def cube(knobs, values, allows=lambda config: True):
    return Space((Variant(tuple(Knob(f"K{i}", tuple(range(values)), 0) for i in range(knobs)), allows),))


def bowl(config):
    return 1 + sum((value - 3) ** 2 for value in config.values()) / 20


def search(sampler, time_of, trials, in_flight=4):
    """Trials finish out of order, as builds do."""
    study, rng, flying, tried = optuna.create_study(sampler=sampler), random.Random(0), [], []
    while len(tried) < trials and not sampler.is_spent:
        tried.append(sampler.suggest(handle := study.ask()))
        flying.append((handle, tried[-1]))
        if len(flying) >= in_flight:
            handle, config = flying.pop(rng.randrange(min(3, in_flight)))
            study.tell(handle, time_of(config) or 0.0)
            sampler.note(config, time_of(config))
    assert len({frozenset(config.items()) for config in tried}) == len(tried)
    assert all(config in sampler.space for config in tried)
    return tried


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("time_of", [lambda c: None if c["X"] == 4 else c["X"], lambda c: None, lambda c: 1.0])
def test_defaults_come_first_and_then_every_configuration_once(name, time_of):
    tried = search(SAMPLER_CLASSES[name](MIXED, 0, {}), time_of, 100)
    assert tried[:2] == [{"VARIANT": "a", "X": 2, "SCALE": 0.5}, {"VARIANT": "b", "X": 8, "LAYOUT": "z"}]
    assert len(tried) == MIXED.count() == 20


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_study_goes_on_after_its_knobs_change(tmp_path, name):
    changed = Space(
        (Variant((Knob("VARIANT", ("b",), "b"), Knob("X", (4, 16, 24.5, 32, 48), 8), Knob("N", (0, 1), 0))),)
    )
    for space, count in ((MIXED, 12), (changed, 10)):
        with open_study(tmp_path / "s.db", writing=True) as storage:
            store = store_of(storage, space=space, sampler=name)
            for _ in range(count):
                pending = store.ask("stage")
                assert store.tell(pending, TrialResult(ms=pending.config["X"])).config in space
    assert not store.has_more("stage")


def test_an_unknown_sampler_is_refused():
    with pytest.raises(InputError, match="gp, tpe, random, grid"):
        Options(sampler="annealing")
    with pytest.raises(InputError, match="gp, tpe, random, grid"):
        replay("space.csv", sampler="annealing")


def test_setting_up_looks_at_no_configuration():
    SAMPLER_CLASSES["gp"](cube(5, 8, lambda config: pytest.fail("it looked")), 0, {})


def test_a_seed_gives_the_same_search():
    first, again, other = (search(SAMPLER_CLASSES["gp"](cube(3, 8), seed, {}), bowl, 20) for seed in (1, 1, 2))
    assert first == again != other


def test_the_model_finds_the_optimum_and_keeps_away_from_failures():
    def time_of(config):
        return None if config["K0"] > 4 else bowl(config)

    tried = search(SAMPLER_CLASSES["gp"](cube(4, 10), 0, {}), time_of, 80)
    assert min(filter(None, map(time_of, tried))) == 1
    assert sum(time_of(config) is None for config in tried[20:]) < 15  # of 30 by chance


def test_tpe_learns_from_results():
    tried = search(SAMPLER_CLASSES["tpe"](cube(4, 10), 0, {}), bowl, 60)
    assert np.median([bowl(config) for config in tried[30:]]) < 2  # about 3 by chance


@pytest.mark.slow
def test_a_space_too_large_to_list_is_searched_with_a_model_of_bounded_size():
    sampler = SAMPLER_CLASSES["gp"](cube(12, 10, lambda c: c["K0"] * c["K1"] < 50), 0, {})
    tried = search(sampler, bowl, CAPACITY + 10, in_flight=20)
    assert min(map(bowl, tried)) < 1.3  # as many random trials reach about 3
    assert len(sampler._process.points) <= CAPACITY


def test_trials_added_one_by_one_give_the_same_ranking_as_a_fresh_model():
    encoding = Encoding(MIXED)
    codes = encoding.encode(config for variant in MIXED.variants for config in variant.nearest({}))
    known, target = codes[::3], np.array([0.5, -1.0, np.nan, 1.5, -0.5, np.nan, 0.0])
    grown, fresh = Process(Kernel(encoding), known[:3]), Process(Kernel(encoding), known)
    pool = Pool(grown, codes)
    grown.add(known[3:])
    gains = pool.improvement(*grown.whiten(target))
    assert gains == pytest.approx(Pool(fresh, codes).improvement(*fresh.whiten(target)), abs=1e-4)
    assert gains[6] < gains.max() / 100  # it is in flight
