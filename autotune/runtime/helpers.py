"""The modules that lay beside the problem, imported from the export's own copies of them."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Mapping


class HelperModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An importer that puts them in a separate package, so that they neither hide the originals nor are hidden."""

    def __init__(self, package: str, sources: Mapping[str, str]) -> None:
        self._sources = {package: "", **{f"{package}.{name}": source for name, source in sources.items()}}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        is_package = any(other.startswith(f"{name}.") for other in self._sources)
        return importlib.util.spec_from_loader(name, self, is_package=is_package) if name in self._sources else None

    def exec_module(self, module: types.ModuleType) -> None:
        exec(compile(self._sources[module.__name__], f"<{module.__name__}>", "exec"), vars(module))
