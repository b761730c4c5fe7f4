"""The expressions in a template's head: Python's syntax over knobs, tensors and their sizes."""

import ast
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.frontend.custom.cpp import Constants
from autotune.frontend.custom.template import Template
from autotune.fusion.space import Config
from autotune.ir.graph import Value
from autotune.ir.sizes import Size, times

FUNCTIONS = {"cdiv": lambda a, b: -(-a // b), "min": min, "max": max}
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.USub, ast.Constant)
_LOGIC = (ast.Compare, ast.BoolOp, ast.IfExp, ast.Tuple, ast.cmpop, ast.boolop, ast.Not, ast.Load, ast.Div, ast.Pow)


def spelled(name: str) -> str:
    """As a template's author writes it: `self.conv.weight` is `conv.weight`."""
    while "getattr(" in name:
        name, count = re.subn(
            r"getattr\(([^()]*), '([^']*)'\)", lambda m: f"{m[1]}[{m[2] if m[2].isdigit() else repr(m[2])}]", name
        )
        if not count:
            break
    return name.removeprefix("self.")


def numbers_in(name: str, value: Any) -> dict[str, int | float]:
    """An attribute that is a number, or the items of one such as `stride`."""
    items = {f"{name}[{at}]": it for at, it in enumerate(value)} if isinstance(value, tuple | list) else {name: value}
    return items if all(type(each) in (int, float, bool) for each in items.values()) else {}


def is_mentioned(number: str, words: Collection[str]) -> bool:
    """By its last name: `eps` for `bn.eps`, and `stride` for `conv.stride[0]`."""
    return re.findall(r"[^\W\d]\w*", f"self.{number}")[-1] in words


@dataclass(frozen=True)
class Scope:
    template: Template
    tensors: Mapping[str, Value]
    numbers: Mapping[str, Any]  # the model's own scalars

    def as_cpp(self, text: object, size: Callable[[Size], str], others: Mapping[str, str]) -> str:
        """The expression in C++. `others` gives the C++ of further names."""
        names = {knob.name: f"knob_{knob.name}" for knob in self.template.knobs} | dict(others)
        own = {name: f"({name})" for name in self._constants.names()}
        return ast.unparse(_AsInPython().visit(self._resolved(text, size, names, _ARITHMETIC, own)))

    def as_python(self, text: object, size: Callable[[Size], object]) -> str:
        """The expression with only knobs and FUNCTIONS left in it."""
        names = {knob.name: knob.name for knob in self.template.knobs}
        words = (word for word in re.findall(r"\w+", str(text)) if word in self._constants)
        own = {word: f"({number})" for word in words if (number := self._constants.number(word)) is not None}
        return ast.unparse(self._resolved(text, size, names, _ARITHMETIC + _LOGIC, own))

    @cached_property
    def _constants(self) -> Constants:
        return self.template.constants()

    def for_jinja(self) -> dict[str, Any]:
        """The template's variables, nested by name. None stands for a size that is only known at run time."""
        root: dict[str, Any] = {}
        described = {
            name: {"shape": list(map(_fixed, value.shape)), "numel": _fixed(times(*value.shape))}
            for name, value in self.tensors.items()
        }
        # A number that the file never names, such as a layer's index, must not tell one stage from another.
        words = set(re.findall(r"\w+", self.template.body))
        named = {name: it for name, it in self.numbers.items() if is_mentioned(name, words)}
        for name, leaf in {**named, **described}.items():
            *path, last = [int(part) if part.isdigit() else part for part in re.findall(r"[^.\[\]']+", name)]
            branch: Any = root
            for part in path:
                branch = branch.setdefault(part, {})
            branch[last] = leaf
        return root

    def _resolved(
        self,
        text: object,
        size: Callable[[Size], object],
        names: Mapping[str, str],
        allowed: tuple[type, ...],
        constants: Mapping[str, str],
    ) -> ast.AST:
        def resolve(node: Any) -> Any:
            if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
                name = ast.unparse(node)
                is_constant = name in constants and name not in {*names, *self.numbers, *self.tensors}
                return ast.Name(constants[name] if is_constant else self._lookup(text, name, size, names))
            if isinstance(node, ast.Call) and ast.unparse(node.func) in FUNCTIONS and len(node.args) == 2:
                return ast.Call(node.func, list(map(resolve, node.args)), [])
            if not issubclass(type(node), allowed):
                raise self.template.mistake(text, f"cannot read {text!r}: use + - * // %, cdiv(a, b), min and max.")
            for field, value in ast.iter_fields(node):
                if isinstance(value, list | ast.AST):
                    setattr(node, field, list(map(resolve, value)) if isinstance(value, list) else resolve(value))
            return node

        try:
            return resolve(ast.parse(str(text).strip(), mode="eval").body)  # type: ignore[no-any-return]
        except SyntaxError as error:
            raise self.template.mistake(text, f"cannot read {text!r}: {error.msg}.") from None

    def _lookup(self, text: object, name: str, size: Callable[[Size], object], names: Mapping[str, str]) -> str:
        if name in names:
            return names[name]
        if name in self.numbers:
            return f"({self.numbers[name] + 0!r})"
        measured = re.fullmatch(r"(.*)\.(?:numel|shape\[(-?\d+)\])", name)
        if measured and measured[1] in self.tensors:
            shape = self.tensors[measured[1]].shape
            if measured[2] is None:
                return _enclosed(size(times(*shape)))
            if -len(shape) <= int(measured[2]) < len(shape):
                return _enclosed(size(shape[int(measured[2])]))
            raise self.template.mistake(text, f"{measured[1]} has {len(shape)} dimensions, so there is no {name}.")
        known = ", ".join(dict.fromkeys([*names, *self.numbers, *self.tensors]))
        raise self.template.mistake(
            text, f"{name} is not known here. Known are: {known}; a tensor has .numel and .shape[i]."
        )


class _AsInPython(ast.NodeTransformer):
    """C++ rounds quotients towards 0, and computes literals in 32 bits. templates/custom/kernel.cu.j2 has the names."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        left, right = self.visit(node.left), self.visit(node.right)
        if isinstance(node.op, ast.FloorDiv | ast.Mod):
            return ast.Call(ast.Name("floor_mod" if isinstance(node.op, ast.Mod) else "floor_div"), [left, right], [])
        return ast.BinOp(_widened(left), node.op, _widened(right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return ast.UnaryOp(node.op, _widened(self.visit(node.operand)))

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Constant(int(node.value)) if isinstance(node.value, bool) else node


def _widened(node: ast.expr) -> ast.expr:
    return ast.Call(ast.Name("widened"), [node], []) if isinstance(node, ast.Name | ast.Constant) else node


def with_knobs(code: str, config: Config) -> str:
    """An expression from `as_python`, with the knobs' values in it and `cdiv` written out."""

    class Substitute(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Name(f"({config[node.id]!r})") if node.id in config else node

        def visit_Call(self, node: ast.Call) -> ast.AST:
            self.generic_visit(node)
            is_cdiv = ast.unparse(node.func) == "cdiv"
            return ast.Name("(-(-({}) // ({})))".format(*map(ast.unparse, node.args))) if is_cdiv else node

    return ast.unparse(Substitute().visit(ast.parse(code)))


def _enclosed(size: object) -> str:
    return str(size) if re.fullmatch(r"[\w.]+", str(size)) else f"({size})"


def _fixed(size: Size) -> int | None:
    return size if isinstance(size, int) else None
