"""Made-up runs of a live model, with a part for each outcome."""

from dataclasses import replace

from autotune.digest import digest
from autotune.fusion.parts import Part
from autotune.fusion.space import Knob, Space, Variant
from autotune.measure.results import ModelResult, TrialResult
from autotune.search.store.location import open_study
from autotune.search.store.records import Run, StageResult, Trial, Winner
from autotune.search.store.trials import TrialStore

CONDITIONS = {"live": True, "gate": "accuracy", "problem": "abc", "settings": {}, "device": "H100"}
CONFIG = {"VARIANT": "wgmma", "ARITHMETIC": "bfloat16", "TILE_M": 128, "TILE_N": 256, "TILE_K": 64, "STAGES": 4}


def part(name, ops, layer, eager_ms, repeats=16, *, template=True):
    modules = [f"model.layers.{index}.{layer}" for index in range(repeats)]
    family = name.rpartition("_")[0] if template else None
    return Part(name, family, ops, "1 x 2048 x 8192", modules, "modeling_llama.py:155", eager_ms, eager_ms / 2)


def live_run(name="Llama.forward (input_ids 1 x 2048)", device_type="cuda"):
    """Eager takes 16 ms, and the kernel of matmul_1 gains 4 of them."""
    parts = [
        part("reduce_0", ["rms_norm"], "input_layernorm", 0.1),
        part("matmul_1", ["linear", "silu", "mul"], "mlp.up_proj", 0.5),
        part("matmul_2", ["linear"], "self_attn.q_proj", 0.125),
        part("pointwise_3", ["mul", "add"], "self_attn", 0.05),
        part("pointwise_4", ["embedding"], "embed", 0.4, repeats=1),
        part("sdpa_5", ["scaled_dot_product_attention"], "self_attn", 0.2, template=False),
    ]
    trials = [
        Trial(0, "matmul_1", CONFIG | {"STAGES": 2}, TrialResult(ms=0.375, error=0.2)),
        Trial(1, "matmul_2", CONFIG, TrialResult(ms=0.25, error=0.2)),
        Trial(2, "reduce_0", {"TEAM": 32}, TrialResult(ms=0.05, error=0.2)),
        Trial(3, "pointwise_3", {"VECTOR": 8}, TrialResult("compile", "k.cu(3): error: no such thing")),
        Trial(4, "matmul_1", CONFIG, TrialResult(ms=0.25, error=0.2)),
    ]
    stages = [
        StageResult("reduce_0", None, None, None, 0.1),
        StageResult("matmul_1", 4, 4, 0.25, 0.5),
        StageResult("matmul_2", None, 1, 0.25, 0.125),
        StageResult("pointwise_3", None, None, None, None),
        StageResult("pointwise_4", None, None, None, None),
    ]
    result = ModelResult(TrialResult(ms=12.0, error=0.3), ("own inputs",), 16.0 if device_type == "cuda" else None)
    winner = Winner(5, {}, stages, ["scaled_dot_product_attention"], {2: "2.5x eager's error"}, result, "# program")
    return Run("key", name, CONDITIONS | {"device_type": device_type}, 0.0, trials, winner, parts)


def only_replayed(run):
    """The run, had PyTorch's own operations won from a CUDA graph."""
    stages = [replace(stage, trial=None) for stage in run.winner.stages]
    return replace(run, winner=replace(run.winner, stages=stages, result=replace(run.winner.result, replayed=True)))


def lost(run):
    """The run, had its kernels lost as a whole."""
    result = replace(run.winner.result, verdict=TrialResult(ms=20.0, error=0.3))
    return replace(run, winner=replace(run.winner, result=result, submission=None))


def store(run, path):
    """Adds the run to a study, as a search does."""
    names = [part.name for part in run.parts if part.template]
    keys = {name: f"{name}-{digest(run.problem, run.conditions)}" for name in names}
    spaces = dict.fromkeys(names, Space([Variant((Knob("TILE", tuple(range(8)), 0),))]))
    with open_study(path, writing=True) as storage:
        study = TrialStore(storage, problem=run.problem, conditions=run.conditions, keys=keys, spaces=spaces, seed=0)
        study.set_parts(run.parts)
        for trial in run.trials:
            study.tell(study.ask(trial.stage), trial.verdict)
        study.set_winner(run.winner)
