"""Finding the problems of a suite, and knowing each again wherever it is moved."""

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.digest import digest
from autotune.errors import InputError
from autotune.frontend.problem.helpers import USUAL_IMPORTS, helpers_of, imports
from autotune.frontend.problem.source import Problem, read_text
from autotune.options import Options

_GLOBAL_SWITCHES = re.compile(r"backends|set_\w+|use_deterministic_algorithms|setattr|exec|__import__")


@dataclass(frozen=True)
class SuiteProblem:
    name: str  # on the scoreboard: its path below the folder that holds them all
    path: Path
    source: Problem | None = None  # unless it is `unreadable`
    key: str = ""  # names its files in the suite's folder, by what it says and not by where it is
    is_tidy: bool = True  # whether it leaves a process as it found it, so that the next problem can follow it there
    unreadable: str = ""


def find_problems(
    paths: Sequence[Path], settings: Mapping[str, Any], options: Options, *, outside: Path
) -> tuple[list[SuiteProblem], list[Path]]:
    """The problems in the order of `paths`, within a folder in natural order, and the files that are no problems."""
    if both := [name for name in settings if name in options.vary]:
        raise InputError(f"Give {both[0]} to --set or to --vary, not to both.")
    files: dict[Path, Path] = {}
    skipped = []
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no file or folder {path}.")
        for file in _python_files(path, outside.resolve()) if path.is_dir() else [path]:
            if file == path or _may_be_a_problem(file):
                files.setdefault(Path(os.path.abspath(file)), file)
            else:
                skipped.append(file)
    if not files:
        raise InputError(f"There is no problem file in {', '.join(map(str, paths)) or 'an empty list of paths'}.")
    root = os.path.commonpath([absolute.parent for absolute in files])
    problems = [_suite_problem(str(full.relative_to(root)), file, settings, options) for full, file in files.items()]
    sources = [problem.source for problem in problems if problem.source]
    for verb, given, used in (
        ("set", settings, {name for source in sources for name in source.settings}),
        ("vary", options.vary, {name for source in sources for name in source.vary}),
    ):
        if unused := [name for name in given if name not in used]:
            raise InputError(f"None of the problems has a constant {unused[0]} to {verb}.")
    return problems, skipped


def _python_files(folder: Path, outside: Path) -> Iterator[Path]:
    try:
        children = sorted(folder.iterdir(), key=_natural)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    for child in children:
        if child.name.startswith(".") or child.resolve() == outside:
            continue
        if not child.is_dir():
            yield from [child] * (child.suffix == ".py")
        elif not folder.resolve().is_relative_to(child.resolve()):  # a link may lead back up
            yield from _python_files(child, outside)


def _natural(path: Path) -> tuple[list[int | str], str]:
    """A key for sorting by which 2 comes before 10."""
    parts = re.split(r"([0-9]+)", path.name.casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], path.name


def _may_be_a_problem(path: Path) -> bool:
    """Whether a file in a folder counts: a broken problem must, and a module that problems import must not."""
    try:
        return bool(re.search(r"\bclass\s+Model\b|\bget_inputs\b", read_text(path)))
    except InputError:
        return True


def _suite_problem(name: str, path: Path, settings: Mapping[str, Any], options: Options) -> SuiteProblem:
    try:
        constants = Problem.read(path).constants()
        problem = replace(options, vary={k: ends for k, ends in options.vary.items() if k in constants}).problem(path)
        problem = problem.with_settings({name: settings[name] for name in settings if name in constants})
        tree = problem.tree()
        helpers = {name: ast.unparse(ast.parse(text)) for name, text in helpers_of(problem).items()}
        identity = digest(problem.digest, options.mode, sorted(helpers.items()))
    except (InputError, RecursionError) as error:
        return SuiteProblem(name, path, unreadable=str(error))
    return SuiteProblem(name, path, problem, f"{path.stem[:48]}-{identity[:10]}", _is_tidy(tree))


def _is_tidy(tree: ast.Module) -> bool:
    """Whether a problem leaves its process as it found it. It errs towards no, which only costs fresh processes."""
    nodes = list(ast.walk(tree))
    imported = {node.asname or node.name.partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    texts = (getattr(node, field, None) for node in nodes for field in ("attr", "id", "name", "module"))
    words = {word for text in texts if isinstance(text, str) for word in text.split(".")}
    stores = (node for node in nodes if isinstance(node, ast.Attribute | ast.Subscript))
    patched = {
        part.id
        for node in stores
        if not isinstance(node.ctx, ast.Load)
        for part in ast.walk(node.value)
        if isinstance(part, ast.Name)
    }
    return imports(tree) <= USUAL_IMPORTS and not (patched & imported or any(map(_GLOBAL_SWITCHES.fullmatch, words)))
