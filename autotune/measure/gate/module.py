"""What a module export promises beyond a submission: that its kernels run, its gradients, and torch.compile."""

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from autotune.frontend.problem.loaded import LoadedProblem, seed_everything, tensors_in
from autotune.frontend.problem.ranges import timed_sizes
from autotune.measure.build.cache import private_folder
from autotune.measure.failures import RaisedError, blaming_candidate
from autotune.measure.gate.accuracy import accuracy_ratio, once
from autotune.measure.gate.binaries import note_binaries
from autotune.measure.gate.compare import any_is_half, measure_errors, root_mean_square
from autotune.measure.gate.state import attributes_of
from autotune.measure.gate.structure import Structure, named_tensors
from autotune.measure.gate.wide import wide_type, widen, widen_in_place, widened
from autotune.measure.results import Cause, ModelResult, RejectedError, Setup
from autotune.measure.standalone import small_inputs

_Named = dict[str, torch.Tensor]
_STATE = ("buffers", "attributes")


@dataclass(frozen=True)
class _Step:
    """What a forward and a backward leave."""

    returned: Structure
    outputs: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]
    attributes: dict[str, torch.Tensor]  # the tensors that are neither parameters nor buffers
    fallback: str | None


class ModuleGate:
    def run(self, setup: Setup, text: str, passed: ModelResult) -> ModelResult:
        """Adds its checks to the gate's, which a module that only ever fell back to PyTorch would also pass."""
        problem = self._problem = LoadedProblem(setup.problem, torch.device(setup.device))
        self._seed, self._checks, self._notes = setup.seed, list(passed.checks), list(passed.verdict.notes)
        self._namespace: dict[str, Any] = {}
        try:
            with private_folder() as fresh, blaming_candidate():
                os.environ["TORCH_EXTENSIONS_DIR"] = str(fresh)
                exec(text, self._namespace)
                self._passes = self._namespace.get("PASSES")
                ours, theirs = problem.construct(self._namespace["ModelNew"], setup.seed), problem.model(setup.seed)
                for sizes in timed_sizes(problem):
                    if fallback := self._fallback(ours, problem.at(sizes).inputs(setup.seed)):
                        raise RejectedError(Cause.WRONG, f"on the problem's own inputs, {fallback}")
                inputs = small_inputs(problem, setup.seed)
                if self._passes or self._fallback(ours, inputs):
                    inputs = problem.inputs(setup.seed)
                for _ in range(2):
                    self._in_present_mode(ours, theirs, inputs)
                    ours.train(not ours.training)
                    theirs.train(ours.training)
                if self._passes and not self._passes.backward.programs:
                    raise RejectedError(Cause.WRONG, "on the problem's own inputs, its tuned backward does not run")
                self._checks += ["its tuned backward"] * bool(self._passes)
                note_binaries(self._namespace, self._checks, self._notes)
        except RejectedError as miss:
            return ModelResult(miss.result())
        return replace(passed, checks=tuple(self._checks), verdict=replace(passed.verdict, notes=tuple(self._notes)))

    def _in_present_mode(self, ours: torch.nn.Module, theirs: torch.nn.Module, inputs: Sequence[Any]) -> None:
        mode = "train()" if ours.training else "eval()"
        try:
            wanted = self._step(theirs, inputs)
        except RaisedError as refusal:
            self._notes.append(f"Gradients in {mode} were not checked, because Model has none: {refusal.detail}")
            return
        half, eager = any_is_half(tensors_in((inputs, theirs.state_dict()))), self._step(ours, inputs)
        eager.returned.require_like(wanted.returned, f"with gradients in {mode}, ")
        # A tuned backward rounds in other places than PyTorch's, so the accuracy gate's measure may stand in.
        wide = once(lambda: self._step(theirs, inputs, like=wanted) if self._passes else None)
        parts = {"gradients": f"in {mode}, the gradient of", **dict.fromkeys(_STATE, f"after a backward in {mode},")}
        parts |= {"outputs": f"with gradients in {mode},"} if self._passes else {}
        for part, what in parts.items():
            exact = functools.partial(lambda part: getattr(wide(), part, {}), part)
            _require_close(what, getattr(eager, part), getattr(wanted, part), half, exact)
        self._checks.append(f"gradients in {mode}")
        if eager.fallback:
            self._notes.append(f"With gradients in {mode}, {eager.fallback}")
            return
        try:
            compiled = self._step(ours, inputs, compiled=True)
        except RaisedError:
            try:
                self._step(theirs, inputs, compiled=True)
            except RaisedError:
                self._notes.append(f"torch.compile(fullgraph=True) takes neither this nor Model in {mode}.")
                return
            raise
        compiled.returned.require_like(eager.returned, f"compiled in {mode}, ")
        for what, part in (("", "outputs"), (" the gradient of", "gradients"), ("", "buffers"), ("", "attributes")):
            _require_close(f"compiled in {mode},{what}", getattr(compiled, part), getattr(eager, part), half)
        self._checks.append(f"torch.compile in {mode}")

    def _fallback(self, model: torch.nn.Module, inputs: Sequence[Any]) -> str | None:
        with torch.no_grad():
            return self._step(model, inputs).fallback

    def _step(
        self, model: torch.nn.Module, inputs: Sequence[Any], *, compiled: bool = False, like: _Step | None = None
    ) -> _Step:
        """A forward and a backward, on copies, so that each starts from the same state. `like` is one to widen."""
        model, dtype = copy.deepcopy(model), wide_type(tensors_in((inputs, model.state_dict())))
        if like:
            widen_in_place(tensors_in(attributes_of(model)), dtype)
            inputs = widen(list(inputs), dtype)
        inputs = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), list(inputs))
        leaves = {f"input {name}": tensor for name, tensor in named_tensors(inputs).items()}
        given = tree_map_only(torch.Tensor, torch.clone, inputs)
        # Code generation would add nothing but minutes: the operator is opaque to it.
        call: Any = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
        self._namespace["WARNED"].clear()
        with blaming_candidate(), warnings.catch_warnings(record=True, action="always") as warned:
            seed_everything(self._seed)
            with widened(dtype) if like else contextlib.nullcontext():
                returned = Structure(call(*given))
            outputs = returned.tensors
            types = [each.dtype for each in (like.returned if like else returned).tensors]
            if ends := [(end, own) for end, own in zip(outputs, types, strict=True) if end.requires_grad]:
                seed_everything(self._seed)
                tangents = [torch.randn(end.shape, device=end.device).to(own).to(end.dtype) for end, own in ends]
                with widened(dtype) if like else contextlib.nullcontext():
                    torch.autograd.backward([end for end, _ in ends], tangents)
        leaves |= dict(model.named_parameters())
        buffers = dict(model.named_buffers())
        registered = {id(tensor) for tensor in (*model.parameters(), *buffers.values())}
        attributes = {
            name + keystr(path): leaf.detach()
            for name, value in attributes_of(model).items()
            for path, leaf in tree_leaves_with_path(value)
            if torch.is_tensor(leaf) and id(leaf) not in registered
        }
        return _Step(
            returned,
            {f"output {at}": output.detach() for at, output in enumerate(outputs)},
            {name: leaf.grad.to_dense() for name, leaf in leaves.items() if leaf.grad is not None},
            buffers,
            attributes,
            next((str(each.message) for each in warned if str(each.message).startswith("ModelNew falls")), None),
        )


def _require_close(what: str, got: _Named, wanted: _Named, half: bool, wide: Callable[[], _Named] = dict) -> None:
    """Compares by name. A tensor that is tiny beside the others is noise, as a bias's gradient before a norm is."""
    scales = {name: root_mean_square(tensor) for name, tensor in wanted.items()}
    for name, tensor in wanted.items():
        scale = max(scales[name], 0.1 * max(scales.values()))
        if (ours := got.get(name, torch.zeros_like(tensor))).shape != tensor.shape:
            raise RejectedError(Cause.WRONG, f"{what} {name} has shape {tuple(ours.shape)}, not {tuple(tensor.shape)}")
        errors = measure_errors(ours, tensor, scale, half=half)
        if errors.relative > 1 and not (name in wide() and accuracy_ratio(ours, tensor, wide()[name])[0] <= 1):
            raise RejectedError(Cause.WRONG, f"{what} {name} is off by up to {errors.largest:.4g}")
