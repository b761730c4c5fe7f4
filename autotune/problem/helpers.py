"""The modules and packages beside a problem that it imports, directly or not."""

import ast
import sys
from pathlib import Path

from autotune.problem.source import Problem, read_python

USUAL_IMPORTS = {"torch", "numpy", "kernelbench", *sys.stdlib_module_names} - {"os", "sys", "importlib"}


def helpers_of(problem: Problem) -> dict[str, str]:
    """Their texts, by their paths below the problem's folder."""
    helpers: dict[str, str] = {}
    _add_helpers(problem.tree(), problem.path.resolve().parent, helpers)
    return helpers


def imports(tree: ast.Module) -> set[str]:
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module]
    return {name.partition(".")[0] for name in names}


def _add_helpers(tree: ast.Module, folder: Path, helpers: dict[str, str]) -> None:
    for module in imports(tree) - USUAL_IMPORTS:
        for file in (*folder.glob(f"{module}.py"), *folder.glob(f"{module}/**/*.py")):
            if (name := str(file.relative_to(folder))) not in helpers:
                helpers[name] = read_python(file)
                _add_helpers(ast.parse(helpers[name]), folder, helpers)
