"""The modules and packages beside a problem that it imports, directly or not."""

import ast
import functools
import sys
import types
from collections.abc import Mapping
from importlib import machinery
from pathlib import Path

from autotune.digest import digest
from autotune.frontend.problem.source import Problem, read_python

# A live graph's problem imports autotune, and its folder is the working directory, which may be the checkout.
USUAL_IMPORTS = {"torch", "numpy", "kernelbench", "autotune", *sys.stdlib_module_names} - {"os", "sys", "importlib"}


def helpers_of(problem: Problem) -> dict[str, str]:
    """The helpers' texts, by their paths below the problem's folder."""
    helpers: dict[str, str] = {}
    _add_helpers(problem.tree(), problem.path.resolve().parent, helpers)
    return helpers


@functools.cache
def import_from_beside(path: Path, text: str) -> None:
    """Lets a problem import its helpers. Bytecode is not used: it outlives an edit within one second."""
    folder = path.parent
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    loaders = (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES), (_TextLoader, machinery.SOURCE_SUFFIXES)
    for each in {str((folder / name).parent) for name in helpers_of(Problem(path, text))}:
        sys.path_importer_cache[each] = machinery.FileFinder(each, *loaders)


class _TextLoader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def sources_of(problem: Problem, helpers: Mapping[str, str]) -> dict[str, ast.Module]:
    """The problem and its helpers, by the file names that their functions report."""
    folder = problem.path.resolve().parent
    return {str(problem.path): problem.tree()} | {str(folder / name): ast.parse(text) for name, text in helpers.items()}


def helpers_digest(helpers: Mapping[str, str]) -> str:
    """A name for the helpers that is unchanged by comments and layout."""
    return digest(sorted((name, ast.unparse(ast.parse(text))) for name, text in helpers.items()))


def imports(tree: ast.Module) -> set[str]:
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module]
    return {name.partition(".")[0] for name in names}


def _add_helpers(tree: ast.Module, folder: Path, helpers: dict[str, str]) -> None:
    for module in sorted(imports(tree) - USUAL_IMPORTS):
        for file in (*folder.glob(f"{module}.py"), *sorted(folder.glob(f"{module}/**/*.py"))):
            if (name := str(file.relative_to(folder))) not in helpers:
                helpers[name] = read_python(file)
                _add_helpers(ast.parse(helpers[name]), folder, helpers)
