"""The comparisons that a model's own Python makes of run-time sizes.

PyTorch takes such a size to be 2 or more, and so answers `size > 1` or `size == 0` without noting a condition.
"""

import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from autotune.ir.nodes import is_models_file

Comparison = tuple[Any, str, Any]  # one that held: a symbolic number, an operator, and another number
_SPELLINGS = {  # where the comparison holds, and where it does not
    "__eq__": ("==", "!="),
    "__ne__": ("!=", "=="),
    "__lt__": ("<", ">="),
    "__le__": ("<=", ">"),
    "__gt__": (">", "<="),
    "__ge__": (">=", "<"),
    "__bool__": ("!=", "=="),
}


@contextlib.contextmanager
def noting_comparisons() -> Iterator[list[Comparison]]:
    noted: list[Comparison] = []

    def noting(name: str, method: Any) -> Any:
        def compare(*operands: Any) -> Any:
            if is_models_file(sys._getframe(1).f_code.co_filename) and None not in (values := [*map(_value, operands)]):
                holding, failing = _SPELLINGS[name]
                holds = bool(*values) if name == "__bool__" else getattr(operator, name)(*values)
                noted.append((operands[0], holding if holds else failing, operands[1] if operands[1:] else 0))
            return method(*operands)

        return compare

    with contextlib.ExitStack() as stack:
        for kind in (torch.SymInt, torch.SymFloat):
            for name in _SPELLINGS:
                stack.enter_context(mock.patch.object(kind, name, noting(name, getattr(kind, name))))
        yield noted


def _value(number: Any) -> Any:
    """Its value in the trace. None for what is no number, or depends on data."""
    if isinstance(number, torch.SymInt | torch.SymFloat):
        return number.node.hint
    return number if isinstance(number, int | float) else None
