"""Refusing a call of the API that cannot be right, with the call that is."""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import fields
from typing import ParamSpec, TypeVar

from autotune.errors import InputError, backend_line
from autotune.options import Options, require_type

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_READERS = ("make_plan", "show", "report")  # they take a live model by its name


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        name, signature = function.__name__, inspect.signature(function)
        for given in (*arguments, *(value for keyword, value in keywords.items() if keyword != "on_progress")):
            for each in given if isinstance(given, list | tuple) else [given]:
                _refuse_live_object(name, each)
        for keyword in keywords.keys() - signature.parameters.keys():
            if "options" in signature.parameters and keyword in (field.name for field in fields(Options)):
                raise InputError(f"Write autotune.{name}(..., options=autotune.Options({keyword}=...)).")
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            takes = [each.name + "=" * (each.kind == each.KEYWORD_ONLY) for each in signature.parameters.values()]
            raise InputError(f"Cannot call autotune.{name}({', '.join(takes)}): {error}.") from None
        hints = typing.get_type_hints(function)
        for parameter, value in bound.arguments.items():
            require_type(f"The argument {parameter!r} of autotune.{name}", value, hints[parameter])
        return function(*arguments, **keywords)

    return call


def _refuse_live_object(function: str, given: object) -> None:
    """It goes by attributes, as the coordinator does not import torch."""
    takes = f"autotune.{function} works on files, and got"
    if isinstance(given, types.ModuleType):
        raise InputError(f"{takes} the Python module {given.__name__}. Give its path: {given.__name__}.__file__")
    if not callable(given):
        return
    inner = getattr(given, "_orig_mod", None)
    inner = getattr(given, "_torchdynamo_orig_callable", given) if inner is None else inner
    owner = getattr(inner, "__self__", inner)  # of a method such as forward
    name = getattr(owner, "__name__", type(owner).__name__)
    if inner is not given:
        what, line = f"a compiled {name}", backend_line("model")
    elif isinstance(given, type):
        what, line = f"the class {name}", backend_line(f"{name}(...)")
    elif inspect.isroutine(owner):
        what, line = f"the function {name}", backend_line(name if name.isidentifier() else "function")
    else:
        what, line = f"a live {name}", backend_line("model")
    then = ""
    if function in _READERS:
        then = f"\nThen read its result with autotune.{function}(model={name!r})."
    elif function == "export":
        then = f"\nThen ship it with autotune.export(output='bundle', format='bundle', model={name!r})."
    raise InputError(f"{takes} {what}. The backend tunes that, at its first call:\n    fast = {line}{then}")
