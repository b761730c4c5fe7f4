"""ModelNew's constructor: the problem's own, with whatever else of its file that needs."""

import ast
import copy
from collections.abc import Iterable, Mapping
from typing import Any

from autotune.candidate.python import values_check
from autotune.errors import InputError
from autotune.problem.source import Problem, assigned_names

_FORWARDING_CONSTRUCTOR = "def __init__(self, *args, **kwargs):\n    super().__init__(*args, **kwargs)"


def model_class(problem: Problem, arguments: Mapping[str, Any]) -> str:
    """Source that ends inside `class ModelNew`, ready for a forward to be appended."""
    statements = problem.tree().body
    original = next((s for s in reversed(statements) if isinstance(s, ast.ClassDef) and s.name == "Model"), None)
    if original is None:
        raise InputError(f"{problem.path} must define Model with a `class` statement at its top level.")
    model = copy.deepcopy(original)
    model.body = _without_forward(model.body)
    constructor = next((s for s in model.body if isinstance(s, ast.FunctionDef) and s.name == "__init__"), None)
    if constructor is None:
        constructor = ast.parse(_FORWARDING_CONSTRUCTOR).body[0]  # type: ignore[assignment]
        assert constructor is not None
        model.body.insert(0, constructor)
    needed = _needed_by(model, [statement for statement in statements if statement is not original])
    module = _ForExport({"Model": "ModelNew"}).visit(ast.Module([*needed, model], []))
    if arguments:
        constructor.body.insert(0, ast.parse("\n".join(values_check(arguments))).body[0])
    return _source(module)


def original_model(problem: Problem, beside: ast.Module) -> str:
    """Model and get_init_inputs, with what they need. A name that `beside` also defines is changed."""
    needed = _needed_by(ast.parse("Model, get_init_inputs").body[0], problem.tree().body)
    taken = set[str]().union(*map(_bound_names, beside.body))
    renamed = {name: f"{name}_of_model" for each in needed for name in _defined_names(each) if name in taken}
    return _source(_ForExport(renamed).visit(ast.Module(needed, [])))


def _defined_names(statement: ast.stmt) -> list[str]:
    return [statement.name] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else assigned_names(statement)


def _source(module: ast.Module) -> str:
    """With two blank lines around each class and function."""
    text, follows_block = "", False
    for statement in module.body:
        is_block = isinstance(statement, ast.ClassDef | ast.FunctionDef)
        text += "\n\n" * (is_block or follows_block) + ast.unparse(statement) + "\n"
        follows_block = is_block
    return text.lstrip()


def _without_forward(members: list[ast.stmt]) -> list[ast.stmt]:
    """Also without the methods that only forward uses."""
    methods = {member.name: member for member in members if isinstance(member, ast.FunctionDef)}

    def reachable(names: Iterable[str]) -> set[str]:
        found = set(names)
        while (
            more := {node.attr for name in found for node in ast.walk(methods[name]) if isinstance(node, ast.Attribute)}
            & methods.keys() - found
        ):
            found |= more
        return found

    kept = reachable(methods.keys() - reachable({"forward"} & methods.keys())) - {"forward"}
    return [member for member in members if not isinstance(member, ast.FunctionDef) or member.name in kept]


def _needed_by(root: ast.stmt, statements: list[ast.stmt]) -> list[ast.stmt]:
    """The evaluator runs a submission in the problem's globals, so nothing else is carried over."""
    wanted, chosen = _free_names(root), set[int]()
    while more := [s for s in statements if id(s) not in chosen and _bound_names(s) & (wanted | {"*"})]:
        chosen.update(map(id, more))
        wanted = wanted.union(*map(_free_names, more))
    return [statement for statement in statements if id(statement) in chosen]


def _free_names(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    used = set[str]().union(*map(_free_names, ast.iter_child_nodes(node)))
    if isinstance(node, ast.FunctionDef):
        parameters = {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        return (used - parameters) | _free_names(node.args)
    return used


def _bound_names(node: ast.AST) -> set[str]:
    """Names that a statement defines or changes."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.If) and "__name__" in _free_names(node.test):
        return set()
    changes = isinstance(node, ast.Name | ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
    if changes or (isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("append", "extend", "update")):
        target = node.func if isinstance(node, ast.Call) else node
        while isinstance(target, ast.Subscript | ast.Attribute):
            target = target.value
        return {target.id} if isinstance(target, ast.Name) else set()
    return set[str]().union(*map(_bound_names, ast.iter_child_nodes(node)))


class _ForExport(ast.NodeTransformer):
    """Renames globals, and drops what the static checker or a bare `exec` would stumble over."""

    def __init__(self, renamed: Mapping[str, str]) -> None:
        self._renamed = renamed

    def visit_Module(self, node: ast.Module) -> ast.AST:
        for statement in node.body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                statement.name = self._renamed.get(statement.name, statement.name)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(self._renamed.get(node.id, node.id), node.ctx)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        hidden = {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        return _ForExport({old: new for old, new in self._renamed.items() if old not in hidden}).generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> ast.AST:
        return ast.Expr(ast.Constant(...))

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)  # an annotation may count on `from __future__ import annotations`

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
        return super().generic_visit(node)
