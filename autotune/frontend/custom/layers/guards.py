"""What a template names of a layer, and the guards on its sizes that Dynamo needs for that."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar

from autotune.frontend.custom.binding import space_of
from autotune.frontend.custom.expressions import FUNCTIONS, Scope
from autotune.frontend.custom.knobs import in_jinja
from autotune.frontend.custom.template import Template
from autotune.ir.graph import Value
from autotune.ir.limits import largest_gated
from autotune.ir.sizes import Expression, Size


def mentions(template: Template) -> str:
    """The text in which a pass names tensors and numbers."""
    table = template.table
    values = [value for launch in table["launch"] for value in launch.values()]
    values += [table.get("workspace"), table.get("constraints"), in_jinja(template)]
    return " ".join(str(each) for value in values for each in (value if isinstance(value, list) else [value]))


def has(text: str, pattern: str) -> bool:
    return bool(re.search(rf"(?<![.\w]){pattern}(?!\w)", text))


def fix_sizes_that_jinja_reads(template: Template, fakes: Mapping[str, Tensor]) -> None:
    """Dynamo then compiles again for another value."""
    for name, fake in fakes.items():
        for dim in re.findall(rf"(?<![.\w]){re.escape(name)}\.(?:numel|shape(?:\[(-?\d+)\])?)", in_jinja(template)):
            with contextlib.suppress(IndexError):  # the rendering reports that, with its line
                for size in [fake.shape[int(dim)]] if dim else fake.shape:
                    guard_scalar(size)


def has_config(template: Template, fakes: Mapping[str, Tensor], numbers: Mapping[str, Any]) -> bool:
    """Also makes Dynamo compile again where a size changes the truth of a constraint, for any values of its knobs."""
    symbols: dict[str, Any] = {}

    def named(size: Any) -> Size:
        if isinstance(size, int):
            return size
        symbols[name := f"_size{len(symbols)}"] = size
        return Expression.of(name)

    tensors = {name: Value(name, tuple(map(named, fake.shape))) for name, fake in fakes.items()}
    scope = Scope(template, tensors, numbers)
    constraints = {str(text): scope.as_python(text, str) for text in template.table.get("constraints", ())}
    for code in constraints.values() if symbols else ():
        knobs = {knob.name: knob.values for knob in template.knobs if has(code, knob.name)}
        for values in itertools.product(*knobs.values()):
            with contextlib.suppress(ArithmeticError, TypeError):  # the space reports that, with its line
                bool(eval(code, FUNCTIONS | symbols, dict(zip(knobs, values, strict=True))))  # which adds the guard
    limits = " ".join(code for code in constraints.values() if re.search("[<>]", code))
    _limit_to_gated_sizes(symbols.values(), free_symbols([symbols[name] for name in symbols if has(limits, name)]))
    return space_of(template, constraints, symbols).has_config()


def _limit_to_gated_sizes(sizes: Iterable[torch.SymInt], limited: Collection[object]) -> None:
    """A kernel may have a limit that its head does not state. So past the gate's sizes, Dynamo compiles again."""
    for size in sizes:
        shape_env = size.node.shape_env
        for symbol in (each for each in free_symbols(size) if each not in limited):
            shape_env.evaluate_expr(symbol <= largest_gated(int(shape_env.backed_var_to_val[symbol])))
