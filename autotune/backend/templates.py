"""The option `templates`: users' kernels in the place of layers. One that goes unused is always told of."""

import atexit
import contextlib
import inspect
import os
import traceback
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from autotune.backend.keys import graph_key
from autotune.errors import InputError
from autotune.frontend.custom.layers.calls import Call, watch
from autotune.frontend.custom.layers.graphs import Replacer
from autotune.frontend.custom.template import Template
from autotune.ir.nodes import is_models_file

Layer = type | str  # a class, or its name
_USAGE = "The option 'templates' maps a layer's class or its name to a file, or to {'path': file, 'knobs': {'A': [1]}}"


class Templates:
    """Those of one `torch.compile`. Their files are read once, so that all its graphs get the same kernels."""

    def __init__(self, by_layer: Mapping[Layer, Template], *, expected: bool = True) -> None:
        self.by_layer, self._unmet = by_layer, dict(by_layer) if expected else {}

    def replace_layers(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        on_gpu = any(getattr(each, "is_cuda", False) for each in examples)
        replacer = Replacer(lambda call: self.by_layer.get(self._layer_of(call)), graph_key, on_gpu=on_gpu)
        for call, obstacle in replacer.replace_in(module):
            self._unmet.pop(layer := self._layer_of(call), None)
            if obstacle:
                _warn(f"{self.by_layer[layer].path} is not used where {_name(layer)} {obstacle}.")
        if self._unmet:
            self._tell_of_unmet(module)

    def _layer_of(self, call: Call) -> Layer:
        return next((it for kind in call.kinds for it in (kind, kind.__name__) if it in self.by_layer), "")

    def _tell_of_unmet(self, module: fx.GraphModule) -> None:
        """At once where the model has no such layer, or this graph is all of it. Else a later graph may have one."""
        frames = [frame for frame, _ in traceback.walk_stack(None)]
        at = next((at for at, frame in enumerate(frames) if frame.f_code.co_name == "compile_wrapper"), len(frames))
        compiled = inspect.unwrap(frames[at].f_locals["fn"]) if at < len(frames) else None
        if isinstance(model := getattr(compiled, "__self__", compiled), nn.Module):
            kinds = {kind for part in model.modules() for kind in type(part).__mro__}
            for layer, template in self._unmet.items():
                if layer not in {*kinds, *(kind.__name__ for kind in kinds)}:
                    has = ", ".join(sorted({type(part).__name__ for part in model.modules()}))
                    raise InputError(f"{template.path} is for {_name(layer)}, but the model's layers are: {has}.")
        atexit.unregister(self._warn_of_unmet)
        breaks = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True)
        if breaks or any(map(_is_the_models, frames[:at])):
            atexit.register(self._warn_of_unmet)
        else:
            self._warn_of_unmet()

    def _warn_of_unmet(self) -> None:
        for layer, template in self._unmet.items():
            _warn(f"{template.path} has replaced nothing: no compiled graph calls the forward of {_name(layer)}.")


class _Keywords(dict[str, Any]):
    """Dynamo hands its code to any `torch.compile` with equal keywords. After an edit of a file, none has those."""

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


def templates_of(options: Mapping[str, Any], bundled: Mapping[str, Any]) -> Templates | None:
    """The option's, or else the bundle's. It may have Dynamo trace again, so nothing that lasts may come before it."""
    if options.get("templates") is None:  # a bundle may also hold those of other models
        templates = Templates({name: Template.of_stored(each) for name, each in bundled.items()}, expected=False)
    else:
        templates = _of_this_compilation(options)
    if not templates.by_layer:
        return None
    watch(set(map(_name, templates.by_layer)))
    return templates


def _of_this_compilation(options: Mapping[str, Any]) -> Templates:
    callers = (it.f_locals.get("self") for it, _ in traceback.walk_stack(None) if it.f_code.co_name == "__call__")
    wrapper: Any = next((each for each in callers if isinstance(each, torch._TorchCompileWrapper)), None)
    if isinstance(keywords := getattr(wrapper, "kwargs", None), _Keywords):
        return keywords.templates
    templates = Templates(_read(options))
    if keywords:
        wrapper.kwargs = _Keywords(keywords, templates)
    return templates


def _read(options: Mapping[str, Any]) -> dict[Layer, Template]:
    templates = {}
    for layer, given in options["templates"].items():
        given = given if isinstance(given, Mapping) else {"path": given}
        knobs = given.get("knobs", {})
        is_layer = isinstance(layer, str) or (isinstance(layer, type) and issubclass(layer, nn.Module))
        are_lists = isinstance(knobs, Mapping) and all(isinstance(it, list | tuple | range) for it in knobs.values())
        if not (is_layer and are_lists and isinstance(given.get("path"), str | os.PathLike)) or given.keys() - {
            "path",
            "knobs",
        }:
            raise InputError(f"{_USAGE}, and not {_name(layer)} to {options['templates'][layer]!r}.")
        templates[layer] = Template.read(Path(given["path"]).expanduser(), knobs).narrowed(knobs)
    return templates


def _name(layer: object) -> str:
    return (
        layer if isinstance(layer, str) else layer.__name__ if isinstance(layer, type) else f"a {type(layer).__name__}"
    )


def _is_the_models(frame: FrameType) -> bool:
    return is_models_file(frame.f_code.co_filename) and frame.f_code.co_filename not in (
        contextlib.__file__,
        "<frozen contextlib>",
    )


def _warn(text: str) -> None:
    warnings.warn(f"autotune: {text}", stacklevel=1)
