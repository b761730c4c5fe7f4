"""The user's own Python in an export: the model's class, and whatever of its file and its helpers that needs."""

import ast
import copy
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePath
from typing import Any

from autotune.codegen.python import text_block, values_check
from autotune.frontend.plan import Plan
from autotune.frontend.problem.helpers import helpers_digest, imports
from autotune.frontend.problem.source import assigned_names

_FORWARDING_CONSTRUCTOR = "def __init__(self, *args, **kwargs):\n    super().__init__(*args, **kwargs)"


class UserCode:
    """What an export carries of the problem: only what it needs, as the evaluator runs it in the problem's globals."""

    def __init__(self, plan: Plan, taken: Collection[str], *, as_model_new: bool) -> None:
        """A name of the user's that is `taken` is changed. With `as_model_new`, Model becomes ModelNew."""
        self._plan, statements = plan, plan.problem.tree().body
        wanted = {name for forward in plan.forwards for name in forward.assumptions.constants}
        for returned in (forward.returned for forward in plan.forwards):
            wanted |= _free_names(ast.parse(returned.source.format(*["None"] * len(returned.paths), device="None")))
            statements += [ast.Import([ast.alias(module)]) for module in returned.modules]
        self.dropped_methods: set[str] = set()
        renamed: dict[str, str] = {}
        if as_model_new:
            original = next((s for s in statements[::-1] if isinstance(s, ast.ClassDef) and s.name == "Model"), None)
            self._model = [self._model_new(original)]
            statements = [statement for statement in statements if statement is not original]
            wanted, renamed = wanted | _free_names(self._model[0]), {"Model": "ModelNew"} if original else {}
        else:
            self._model = []
            if not any(_bound_names(statement) & {"get_init_inputs", "*"} for statement in statements):
                statements[:0] = ast.parse("get_init_inputs = list").body
            wanted |= {"Model", "get_init_inputs"}
        self._needed = _needed_for(wanted, statements)
        self.carried = {name for statement in self._needed for name in _bound_names(statement)}
        clashes = (name for each in self._needed for name in _defined_names(each) if name in taken)
        self.renamed = renamed | {name: f"{name}_of_model" for name in clashes}
        self._helpers = {_module_name(path): text for path, text in plan.helpers.items()}
        self._package = f"helpers_{helpers_digest(plan.helpers)[:8]}"

    def text(self) -> str:
        """The source. With `as_model_new` it ends inside the class, ready for a forward to be appended."""
        module = ast.Module(copy.deepcopy([*self._needed, *self._model]), [])
        helpers = self._helper_sources(module)
        rewritten = self._rewriter(self.renamed).visit(module)
        if self._model and (arguments := self._plan.constructor_arguments):
            constructor = next(each for each in rewritten.body[-1].body if getattr(each, "name", "") == "__init__")
            constructor.body.insert(0, ast.parse("\n".join(values_check(arguments))).body[0])
        if not helpers:
            return _source(rewritten)
        listed = "".join(f"    {name!r}: {text_block(source)},\n" for name, source in helpers.items())
        return f"HelperModules({self._package!r}, {{\n{listed}}})\n\n{_source(rewritten)}"

    def as_carried(self, source: str) -> str:
        """A function or an expression of the user's, as `text` has it."""
        return ast.unparse(self._rewriter(self.renamed).visit(ast.parse(source)))

    def _model_new(self, original: ast.ClassDef | None) -> ast.ClassDef:
        model: Any = copy.deepcopy(original) or ast.parse("class ModelNew(Model):\n    ...").body[0]
        members, model.body = model.body, _without_forward(model.body) if original else []
        self.dropped_methods = {each.name for each in members if isinstance(each, ast.FunctionDef)}
        self.dropped_methods -= {each.name for each in model.body if isinstance(each, ast.FunctionDef)}
        if not any(getattr(each, "name", "") == "__init__" for each in model.body):
            model.body.insert(0, ast.parse(_FORWARDING_CONSTRUCTOR).body[0])
        return model  # type: ignore[no-any-return]

    def _helper_sources(self, importer: ast.Module) -> dict[str, str]:
        """The sources of the helpers that a module imports, directly or not, with the packages above them."""
        found: dict[str, str] = {}
        unvisited = [importer]
        while unvisited:
            imported = imports(unvisited.pop())
            for name, text in self._helpers.items():
                if name.partition(".")[0] in imported and name not in found:
                    unvisited.append(ast.parse(text))
                    found[name] = _source(self._rewriter({}).visit(ast.parse(text)))
        parents = {name[:at]: "" for name in found for at, letter in enumerate(name) if letter == "."}
        return dict(sorted((parents | found).items()))

    def _rewriter(self, renamed: Mapping[str, str]) -> "_Rewriter":
        return _Rewriter(renamed, {name.partition(".")[0] for name in self._helpers}, self._package)


def names_bound_in(source: str) -> set[str]:
    return set[str]().union(*map(_bound_names, ast.parse(source).body))


def _module_name(path: str) -> str:
    return ".".join(PurePath(path).with_suffix("").parts).removesuffix(".__init__")


def _defined_names(statement: ast.stmt) -> list[str]:
    """The names that a statement defines, but for `import torch` and the like, which mean the same to everyone."""
    if isinstance(statement, ast.ImportFrom) and statement.module not in ("torch", "typing", "collections.abc"):
        return [alias.asname or alias.name for alias in statement.names]
    if isinstance(statement, ast.Import):
        return [alias.asname for alias in statement.names if alias.asname]
    return [statement.name] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else assigned_names(statement)


def _source(module: ast.Module) -> str:
    """The module's text, with two blank lines around each class and function."""
    text, follows_block = "", False
    for statement in module.body:
        is_block = isinstance(statement, ast.ClassDef | ast.FunctionDef)
        text += "\n\n" * (is_block or follows_block) + ast.unparse(ast.fix_missing_locations(statement)) + "\n"
        follows_block = is_block
    return text.lstrip()


def _without_forward(members: list[ast.stmt]) -> list[ast.stmt]:
    """A class's members without forward, and without the methods that only forward uses."""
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


def _needed_for(wanted: set[str], statements: list[ast.stmt]) -> list[ast.stmt]:
    chosen = set[int]()
    while more := [s for s in statements if id(s) not in chosen and _bound_names(s) & (wanted | {"*"})]:
        chosen.update(map(id, more))
        wanted = wanted.union(*map(_free_names, more))
    needed = [statement for statement in statements if id(statement) in chosen]
    imports = {ast.dump(each): each for each in needed[::-1] if isinstance(each, ast.Import)}
    return [each for each in needed if not isinstance(each, ast.Import) or each in imports.values()]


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


class _Rewriter(ast.NodeTransformer):
    """Renames globals, and imports helpers from the export's own package.

    It also takes out what the static checker, a bare `exec` or Python 3.10 would stumble over.
    """

    def __init__(self, renamed: Mapping[str, str], helpers: Collection[str], package: str) -> None:
        self._renamed, self._helpers, self._package = renamed, helpers, package

    def visit_Module(self, node: ast.Module) -> ast.AST:
        for statement in node.body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                statement.name = self._renamed.get(statement.name, statement.name)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(self._renamed.get(node.id, node.id), node.ctx)

    def visit_alias(self, node: ast.alias) -> ast.AST:
        return ast.alias(node.name, self._renamed.get(node.asname or node.name, node.asname))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.Lambda) -> ast.AST:
        hidden = {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        visible = {old: new for old, new in self._renamed.items() if old not in hidden}
        return _Rewriter(visible, self._helpers, self._package).generic_visit(node)

    visit_Lambda = visit_FunctionDef  # noqa: N815

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for alias in map(self.visit, node.names):
            top = alias.name.partition(".")[0]
            if top not in self._helpers:
                statements.append(ast.Import([alias]))
            elif alias.asname:
                statements.append(ast.Import([ast.alias(f"{self._package}.{alias.name}", alias.asname)]))
            else:
                if top != alias.name:
                    statements.append(ast.Import([ast.alias(f"{self._package}.{alias.name}")]))
                statements.append(ast.ImportFrom(self._package, [ast.alias(top)], 0))
        return statements

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if not node.level and node.module and node.module.partition(".")[0] in self._helpers:
            node.module = f"{self._package}.{node.module}"
        return self.generic_visit(node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        """From Python 3.12 on, `ast.unparse` uses the same quotes inside an f-string as around it."""
        fields = [part for part in ast.walk(node) if isinstance(part, ast.FormattedValue)]
        inside = (each for field in fields for each in ast.walk(field.value))
        if not any(
            isinstance(getattr(each, "value", 0), str | bytes) or type(each) is ast.JoinedStr for each in inside
        ):
            return self.generic_visit(node)
        template, values = "", list[ast.expr]()
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                conversion = f"!{chr(part.conversion)}" if part.conversion > 0 else ""
                template += "{" + conversion + ":{}" * bool(part.format_spec) + "}"
                values += map(self.visit, filter(None, (part.value, part.format_spec)))
            else:
                template += ast.literal_eval(part).replace("{", "{{").replace("}", "}}")
        return ast.Call(ast.Attribute(ast.Constant(template), "format", ast.Load()), values, [])

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """`ast.unparse` drops the brackets of `x[(*front, 0)]`."""
        kinds = {type(item) for item in getattr(node.slice, "elts", ())}
        if isinstance(node.slice, ast.Tuple) and ast.Starred in kinds and ast.Slice not in kinds:
            node.slice = ast.BinOp(ast.Tuple([], ast.Load()), ast.Add(), node.slice)
        return self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> ast.AST:
        return ast.Expr(ast.Constant(...))

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)  # an annotation may count on `from __future__ import annotations`

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
        return super().generic_visit(node)
