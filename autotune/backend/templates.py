"""The option `templates`: users' kernels in the place of layers. One that goes unused is always told of."""

import atexit
import contextlib
import inspect
import os
import traceback
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from autotune.backend.keys import graph_key
from autotune.errors import InputError
from autotune.frontend.custom.layers.calls import Kind, kind_of, name_of, watch
from autotune.frontend.custom.layers.graphs import Replacer
from autotune.frontend.custom.template import Template
from autotune.ir.nodes import is_models_file

_USAGE = "The option 'templates' maps a layer's class or its name to a file, or to {'path': file, 'knobs': {'A': [1]}}"


class Templates:
    """Those of one `torch.compile`. Their files are read once, so that all its graphs get the same kernels."""

    def __init__(self, by_layer: Mapping[Kind, Template], *, expected: bool = True) -> None:
        self.by_layer, self._expected = by_layer, expected
        self._unmet = dict(by_layer) if expected else {}

    def replace_layers(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        on_gpu = any(getattr(each, "is_cuda", False) for each in examples)
        calls = list(Replacer(self.by_layer, graph_key, on_gpu=on_gpu).replace_in(module))
        for call, obstacle in calls:
            self._note(call.kind, obstacle and f"{name_of(call.kind)} {obstacle}")
        model, is_outermost = _compiled_model()
        if model is not None and self._expected:
            self._require_layers(model)
            self._note_bypassed(model, {id(each) for each in examples}, {id(call.layer()) for call, _ in calls})
        atexit.unregister(self._warn_of_unmet)
        if is_outermost and not getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True):
            self._warn_of_unmet()
        elif self._unmet:  # a later graph may call it
            atexit.register(self._warn_of_unmet)

    def _note(self, kind: Kind, unused_where: str | None) -> None:
        self._unmet.pop(kind, None)
        if unused_where:
            _warn(f"{self.by_layer[kind].path} is not used where {unused_where}.")

    def _require_layers(self, model: nn.Module) -> None:
        for kind, template in self._unmet.items():
            if not any(kind_of(part, [kind]) for part in model.modules()):
                has = ", ".join(sorted({type(part).__name__ for part in model.modules()}))
                raise InputError(f"{template.path} is for {name_of(kind)}, but the model's layers are: {has}.")

    def _note_bypassed(self, model: nn.Module, read: Collection[int], called: Collection[int]) -> None:
        """As the fast path of nn.TransformerEncoderLayer does to its norms. A tied weight may be read for another."""
        owners = Counter(id(weight) for part in model.modules() for weight in part.parameters(recurse=False))
        first: dict[Kind, str] = {}
        for path, part in model.named_modules():
            is_read = any(id(it) in read and owners[id(it)] == 1 for it in part.parameters(recurse=False))
            if is_read and id(part) not in called and (kind := kind_of(part, self.by_layer)):
                first.setdefault(kind, f"model.{path}".rstrip("."))
        for kind, path in first.items():
            self._note(kind, f"the weights of {path} are read without a call of {name_of(kind)}.forward")

    def _warn_of_unmet(self) -> None:
        for kind, template in self._unmet.items():
            _warn(f"{template.path} has replaced nothing: no compiled graph calls the forward of {name_of(kind)}.")


class _Keywords(dict[str, Any]):
    """Dynamo shares compiled code between backends with equal keywords. These are equal only if their files are."""

    def __init__(self, keywords: Mapping[str, Any], templates: Templates) -> None:
        super().__init__(keywords)
        self.templates, self._verdicts = templates, dict[int, tuple[object, bool]]()

    def __eq__(self, other: Any) -> bool:
        if not super().__eq__(other):
            return False
        if id(other) not in self._verdicts:  # Dynamo asks at every call
            self._verdicts[id(other)] = other, False
            with contextlib.suppress(InputError):
                theirs = other.templates.by_layer if isinstance(other, _Keywords) else _read(other["options"])
                self._verdicts[id(other)] = other, theirs == self.templates.by_layer
        return self._verdicts[id(other)][1]


def templates_of(module: fx.GraphModule, options: Mapping[str, Any], bundled: Mapping[str, Any]) -> Templates | None:
    """The option's, or else the bundle's. It may have Dynamo trace again, so nothing that lasts may come before it."""
    if options.get("templates") is None:  # a bundle may also hold those of other models
        templates = Templates({name: Template.of_stored(each) for name, each in bundled.items()}, expected=False)
    else:
        templates = _of_this_compilation(options)
    if not templates.by_layer:
        return None
    watch(templates.by_layer, module)
    return templates


def _of_this_compilation(options: Mapping[str, Any]) -> Templates:
    """They are kept on the object in which `torch.compile` holds its backend and keywords."""
    callers = (it.f_locals.get("self") for it, _ in traceback.walk_stack(None) if it.f_code.co_name == "__call__")
    wrapper: Any = next((each for each in callers if isinstance(each, torch._TorchCompileWrapper)), None)
    if isinstance(keywords := getattr(wrapper, "kwargs", None), _Keywords):
        return keywords.templates
    templates = Templates(_read(options))
    if keywords:
        wrapper.kwargs = _Keywords(keywords, templates)
    return templates


def _read(options: Mapping[str, Any]) -> dict[Kind, Template]:
    templates = {}
    for kind, value in options["templates"].items():
        given = {"knobs": {}, **value} if isinstance(value, Mapping) else {"knobs": {}, "path": value}
        if not _is_valid(kind, given):
            named = name_of(kind) if isinstance(kind, str | type) else f"a {type(kind).__name__}"
            raise InputError(f"{_USAGE}, and not {named} to {value!r}.")
        templates[kind] = Template.read(Path(given["path"]).expanduser(), given["knobs"]).narrowed(given["knobs"])
    return templates


def _is_valid(kind: object, given: Mapping[str, Any]) -> bool:
    return (
        (isinstance(kind, str) or (isinstance(kind, type) and issubclass(kind, nn.Module)))
        and given.keys() == {"path", "knobs"}
        and isinstance(given["path"], str | os.PathLike)
        and isinstance(given["knobs"], Mapping)
        and all(isinstance(values, list | tuple | range) for values in given["knobs"].values())
    )


def _compiled_model() -> tuple[nn.Module | None, bool]:
    """What `torch.compile` was given, if that is a module, and whether Dynamo is compiling its outermost frame."""
    is_outermost = True
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "compile_wrapper":
            compiled = inspect.unwrap(frame.f_locals["fn"])
            model = getattr(compiled, "__self__", compiled)
            return model if isinstance(model, nn.Module) else None, is_outermost
        file = frame.f_code.co_filename
        is_outermost &= not is_models_file(file) or file in (contextlib.__file__, "<frozen contextlib>")
    return None, False


def _warn(text: str) -> None:
    warnings.warn(f"autotune: {text}", stacklevel=1)
