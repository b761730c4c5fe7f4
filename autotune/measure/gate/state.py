"""What a model and a submission carry from call to call. `forward` may assign it anew, so it is found by name."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from autotune.frontend.problem.loaded import tensors_in
from autotune.measure.gate.compare import FLOAT_TOLERANCE, RELATIVE, differ, identical, measure_errors, root_mean_square
from autotune.measure.gate.means import settle_mean
from autotune.measure.gate.structure import Structure
from autotune.measure.results import Cause, RejectedError
from autotune.measure.timing import synchronize

# Whether a tensor that misses the bound will do: from its name, its position, and the two values.
Otherwise = Callable[[str, int, torch.Tensor, torch.Tensor], bool]
_Pair = tuple[str, int, torch.Tensor, torch.Tensor]  # such a name and position, the submission's and the model's

SMALL = 1 << 14  # elements
_SCALARS = frozenset((bool, int, float, str, type(None)))
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


def attributes_of(model: torch.nn.Module) -> dict[str, Any]:
    """The parameters, buffers and plain attributes of all a model's modules, by qualified name."""
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        # Pruning, spectral norm and weight norm compute theirs again before each use, so those are no state.
        hooks = module._forward_pre_hooks.values()
        derived = [getattr(hook, field, None) for hook in hooks for field in ("name", "_tensor_name")]
        plain = [item for item in vars(module).items() if item[0] not in _OF_EVERY_MODULE and item[0] not in derived]
        for name, value in (*module._parameters.items(), *module._buffers.items(), *plain):
            found[f"{prefix}.{name}" if prefix else name] = value
    return found


def _is_no_parameter(name: str, tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, torch.nn.Parameter)


class Snapshot:
    """What a model's attributes are bound to, with copies of the tensors that `is_kept` chooses."""

    def __init__(self, model: torch.nn.Module, is_kept: Callable[[str, torch.Tensor], bool] = _is_no_parameter) -> None:
        self._model = model
        self._bound = {name: _with_new_containers(value) for name, value in attributes_of(model).items()}
        self._copies = {
            name: [(tensor, tensor.detach().clone()) for tensor in _tensors_of(value) if is_kept(name, tensor)]
            for name, value in self._bound.items()
        }

    def changed(self, ignoring: Collection[str] = ()) -> set[str]:
        """The attributes that have since been assigned, added, deleted or written to."""
        now = attributes_of(self._model)
        names = (now.keys() | self._bound.keys()).difference(ignoring)
        return {name for name in names if self._is_rebound(name, now)} | {name for name, *_ in self._written(names)}

    def restore(self, names: Collection[str] | None = None) -> None:
        now = attributes_of(self._model)
        names = now.keys() | self._bound.keys() if names is None else names
        for name in names:
            if self._is_rebound(name, now):
                self._bind(self._model, name, _with_new_containers)
        for _, tensor, saved in self._written(names):
            if (tensor.shape, tensor.dtype) != (saved.shape, saved.dtype):
                tensor.data = saved.clone()
            else:
                tensor.detach().copy_(saved)

    def rewind_copy(self, spare: torch.nn.Module) -> None:
        """Makes a deep copy of the present model one of the model as it was."""
        saved = {id(tensor): copy for pairs in self._copies.values() for tensor, copy in pairs}

        def as_it_was(tensor: torch.Tensor) -> torch.Tensor:
            copy = saved.get(id(tensor), tensor).detach().clone()
            return torch.nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copy

        for name in self.changed():
            self._bind(spare, name, lambda value: tree_map_only(torch.Tensor, as_it_was, value))

    def _written(self, names: Collection[str]) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
        """The tensors of those attributes that no longer equal their copies, with the names and the copies."""
        kept = [(name, *pair) for name in names for pair in self._copies.get(name, ())]
        return list(itertools.compress(kept, differ([(tensor, saved) for _, tensor, saved in kept])))

    def _is_rebound(self, name: str, now: dict[str, Any]) -> bool:
        if name not in now or name not in self._bound:
            return name in now or name in self._bound
        if now[name] is self._bound[name]:
            return False
        return list(map(id, tree_leaves(now[name]))) != list(map(id, tree_leaves(self._bound[name])))

    def _bind(self, model: torch.nn.Module, name: str, copied: Callable[[Any], Any]) -> None:
        if name in self._bound:
            setattr(*_owner_of(model, name), copied(self._bound[name]))
        else:
            delattr(*_owner_of(model, name))


class SharedState:
    """The state that a submission must keep as the model does.

    That is the state_dict, and any other attribute that the model's forward changes and the submission has too.
    """

    def __init__(self, model: torch.nn.Module, submission: torch.nn.Module) -> None:
        self._model, self._submission = model, submission
        names = _paired_names(model, submission)
        self.is_paired, self._names = names is not None, names or {}
        self._stored = set(_stored_tensors(model))
        self._changed: set[str] = set()  # of the model's other attributes

    def pairs(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Each name in the model's state_dict, with its present tensor and the submission's."""
        theirs, ours = attributes_of(self._model), attributes_of(self._submission)
        for name, our_name in self._names.items():
            if torch.is_tensor(theirs.get(name)) and torch.is_tensor(ours.get(our_name)):
                yield name, theirs[name].detach(), ours[our_name].detach()

    def snapshot(self, *, with_parameters: bool = False) -> tuple[Snapshot, Snapshot]:
        """A snapshot of the model, and one of the submission."""
        parameters = {*self._names, *self._names.values()} if with_parameters else ()
        shared = {*self._names.values(), *attributes_of(self._model).keys() - self._stored}

        def is_kept(name: str, tensor: torch.Tensor) -> bool:
            return name in parameters or _is_no_parameter(name, tensor)

        theirs = Snapshot(self._model, is_kept)
        return theirs, Snapshot(self._submission, lambda name, tensor: name in shared and is_kept(name, tensor))

    def restore(self, snapshots: tuple[Snapshot, Snapshot]) -> None:
        """Sets both back, but for state that the submission keeps in a way of its own, where neither is."""
        theirs, ours = snapshots
        others = self._changed | theirs.changed(ignoring=self._stored)
        others = others if others <= attributes_of(self._submission).keys() else set()
        theirs.restore([*self._names, *others])
        ours.restore([*self._names.values(), *others])

    def note_changes(self, before: Snapshot) -> None:
        """Remembers which other attributes a call of the model has changed."""
        self._changed |= before.changed(ignoring=self._stored)

    def check(self, bound: float, *, half: bool, otherwise: Otherwise | None = None) -> None:
        """Compares the state. `bound` is for the state_dict, except in half precision, where a rounding exceeds it."""
        for name, at, our, their in _small_on_host(self._differing()):
            our, most = our.to(their.device), 1.0 if half or name in self._changed else bound / RELATIVE
            if (variance := self._variance_beside(name, their)) is not None:
                our = settle_mean(our, their, variance.sqrt(), most * FLOAT_TOLERANCE)
            errors = measure_errors(our, their, root_mean_square(their), half=half)
            # The reference's own mean is only as exact as the spread of its data allows.
            is_off = errors.relative > most and (errors.largest > (1e-5 if half else 1e-7) or "mean" not in name)
            if is_off and not (otherwise and otherwise(name, at, our, their)):
                raise RejectedError(Cause.WRONG, f"afterwards {name} is off by up to {errors.largest:.4g}")

    def align(self) -> None:
        """Gives the submission the model's values, so that each call is judged by its own errors alone."""
        for *_, our, their in self._differing():
            with contextlib.suppress(RuntimeError):  # an expanded tensor takes no copy
                our.detach().copy_(their)

    def _variance_beside(self, name: str, mean: torch.Tensor) -> torch.Tensor | None:
        owner, attribute = _owner_of(self._model, name)
        variance = getattr(owner, "running_var", None) if attribute == "running_mean" else None
        return variance if isinstance(variance, torch.Tensor) and variance.shape == mean.shape else None

    def _differing(self) -> list[_Pair]:
        pairs = list(self._all_pairs())
        return list(itertools.compress(pairs, differ([(our.to(their.device), their) for *_, our, their in pairs])))

    def _all_pairs(self) -> Iterator[_Pair]:
        theirs, ours = attributes_of(self._model), attributes_of(self._submission)
        others = {name: name for name in sorted(self._changed & ours.keys()) if tensors_in(theirs.get(name))}
        for name, our_name in (self._names | others).items():
            got, wanted = Structure(ours.get(our_name), name), Structure(theirs.get(name), name)
            got.require_like(wanted, "afterwards ")
            for at, (our, their) in enumerate(zip(got.tensors, wanted.tensors, strict=True)):
                if our.shape != their.shape or our.is_floating_point() != their.is_floating_point():
                    layouts = (f"{tensor.dtype} {tuple(tensor.shape)}" for tensor in (our, their))
                    raise RejectedError(Cause.WRONG, f"afterwards {name} is {', not '.join(layouts)}")
                yield name, at, our, their


def cast_wholly(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Casts the model, with the plain attributes that `model.to(dtype)` leaves out."""

    def is_left(tensor: torch.Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype != dtype

    for name, value in attributes_of(model.to(dtype)).items():
        if any(map(is_left, tensors_in(value))):
            cast = tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype) if is_left(tensor) else tensor, value)
            setattr(*_owner_of(model, name), cast)


@contextlib.contextmanager
def cast_for_now(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Casts the model for a block, after which each parameter and buffer gets its own type and values back."""
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers(remove_duplicate=False))}
    names = [name for name, tensor in tensors.items() if tensor.is_floating_point() or tensor.is_complex()]
    names = [name for name in names if tensors[name].dtype != dtype]
    before = Snapshot(model, lambda name, tensor: name in names)
    model.to(dtype)
    try:
        yield
    finally:
        before.restore(names)


def _paired_names(model: torch.nn.Module, submission: torch.nn.Module) -> dict[str, str] | None:
    """The submission's name for each tensor of the state_dict: the same or, failing that, by its seeded value."""
    theirs, ours = _stored_tensors(model), _stored_tensors(submission)
    if theirs.keys() == ours.keys():
        return {name: name for name in theirs} if all(theirs[n].shape == ours[n].shape for n in theirs) else None
    are_alike = len(theirs) == len(ours) and all(map(identical, theirs.values(), ours.values()))
    return dict(zip(theirs, ours, strict=True)) if are_alike else None


def _stored_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The tensors of the state_dict, by the name of their attribute: a hook may give them other keys."""
    attributes = attributes_of(model)
    names = {id(value): name for name, value in attributes.items()}
    stored = model.state_dict(keep_vars=True).items()
    return {key if key in attributes else names[id(value)]: value for key, value in stored if id(value) in names}


def _owner_of(model: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str]:
    prefix, _, attribute = name.rpartition(".")
    return model.get_submodule(prefix), attribute


def _tensors_of(value: Any) -> list[torch.Tensor]:
    """The tensors in an attribute. `tensors_in` is too slow for every number and size of every layer."""
    if isinstance(value, torch.Tensor):
        return [value]
    parts = value if isinstance(value, tuple) else [value]
    return [] if all(type(part) in _SCALARS for part in parts) else tensors_in(value)


def _with_new_containers(value: Any) -> Any:
    """The value with the same leaves, out of reach of a later `append`."""
    return tree_map(lambda leaf: leaf, value) if isinstance(value, list | dict) else value


def _small_on_host(pairs: list[_Pair]) -> list[_Pair]:
    """Comparing a tensor on a GPU waits for it several times, which takes longer than a small one's copy."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", non_blocking=True) if tensor.numel() <= SMALL else tensor

    found = [(name, at, moved(our), moved(their)) for name, at, our, their in pairs]
    for device in {tensor.device for *_, our, their in pairs for tensor in (our, their)}:
        synchronize(device)
    return found
