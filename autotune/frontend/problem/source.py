"""A problem file as text. Nothing here runs it."""

import ast
import codecs
import difflib
import importlib.util
import os
import shlex
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from autotune.digest import digest
from autotune.errors import InputError, backend_line

MAX_FILE_BYTES = 8 << 20
MODES = ("train", "eval")  # the first leaves a model as it was constructed, which is how KernelBench runs it

DTYPES = ("float32", "float16", "bfloat16")
WHAT_A_PROBLEM_IS = (
    "A problem is a Python file with a class Model, get_inputs() and, for its constructor, get_init_inputs(). "
    f"Any other model is tuned from Python: `{backend_line()}`"
)


@dataclass(frozen=True)
class Problem:
    path: Path
    text: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    mode: str = MODES[0]
    tf32: bool = False  # whether PyTorch may use TF32 for its matrix products
    dtype: str | None = None  # what its floating-point weights and inputs are cast to
    vary: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # constants that are run-time sizes

    def __post_init__(self) -> None:
        for name in self.vary:
            if name not in (known := self.constants()):
                raise InputError(f"{self.path} has no constant {name} to vary. It has: {', '.join(known) or 'none'}.")
            if name in self.settings:
                raise InputError(f"Give {name} to --set or to --vary, not to both.")

    @classmethod
    def read(
        cls, path: Path, settings: Mapping[str, Any] | None = None, mode: str = MODES[0], tf32: bool = False
    ) -> "Problem":
        return cls(path, _read_problem(path), mode=mode, tf32=tf32).with_settings(settings or {})

    def with_settings(self, settings: Mapping[str, Any]) -> "Problem":
        known = self.constants()
        for name in settings:
            if name not in known:
                raise InputError(f"{self.path} has no constant {name} to set. It has: {', '.join(known) or 'none'}.")
        return replace(self, settings={**self.settings, **settings})

    def at(self, sizes: Mapping[str, int]) -> "Problem":
        """The problem with nothing varying: those constants at these sizes, and the others at their high ends."""
        highs = {name: high for name, (_, high) in self.vary.items()}
        return replace(self, settings={**self.settings, **highs, **sizes}, vary={})

    def constants(self) -> list[str]:
        statements = ast.parse(self.text).body
        return list(dict.fromkeys(name for statement in statements for name in assigned_names(statement)))

    def names_in_model(self) -> list[str]:
        """The names that the file uses outside get_inputs() and the plain arithmetic of its constants."""
        statements = [each for each in ast.parse(self.text).body if getattr(each, "name", "") != "get_inputs"]
        code = (
            each for each in statements if any(isinstance(node, ast.Call | ast.arguments) for node in ast.walk(each))
        )
        nodes = (node for statement in code for node in ast.walk(statement))
        return sorted({node.id for node in nodes if isinstance(node, ast.Name)})

    def tree(self) -> ast.Module:
        """The module with each setting assigned right after the statement that it overrides."""
        body, settings = [], self.at({}).settings
        for statement in ast.parse(self.text).body:
            body.append(statement)
            for name in assigned_names(statement):
                if name in settings:
                    value = ast.parse(repr(settings[name]), mode="eval").body
                    override = ast.Assign([ast.Name(name, ast.Store())], value)
                    body.append(ast.copy_location(override, statement))
        return ast.fix_missing_locations(ast.Module(body, []))

    @property
    def digest(self) -> str:
        """A name for the problem that is unchanged by comments, layout and encoding."""
        return digest(
            ast.unparse(self.tree()), *filter(None, ["tf32" * self.tf32, self.dtype, sorted(self.vary.items())])
        )


def require_range(name: str, low: int, high: int) -> None:
    if not 1 <= low < high:
        advice = f"For one size, use --set {name}={low}." if low == high else "It needs 1 <= LOW < HIGH."
        raise InputError(f"--vary {name}={low}:{high} is no range of sizes. {advice}")


def vary_flags(ranges: Mapping[str, Sequence[int]]) -> list[str]:
    return [f"--vary {name}={low}:{high}" for name, (low, high) in ranges.items()]


def assigned_names(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    nodes = (node for target in targets for node in ast.walk(target))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def read_text(path: Path) -> str:
    """A file's text, whatever its byte order mark and line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = data.decode("utf-16").encode()
        return importlib.util.decode_source(data)
    except (SyntaxError, UnicodeError):
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_python(path: Path) -> str:
    """The text of a Python file that is known to parse."""
    text = read_text(path)
    try:
        compile(text, str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno or 1}: {type(error).__name__}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{path} is not Python that can be read: {error}") from None
    return text


def _read_problem(path: Path) -> str:
    """Where that fails, the error says what to do with a file of its kind."""
    try:
        return read_python(path)
    except InputError as error:
        word = shlex.quote(str(path))
        if os.path.isdir(path):
            advice = f"{path} is a folder. Name one problem in it, or tune them all with `autotune suite {word}`."
        elif not os.path.exists(path):
            names = sorted(file.stem for file in path.parent.glob("*.py")) if os.path.isdir(path.parent) else []
            close = [name for name in names if name.startswith(f"{path.stem}_")]  # KernelBench's go by their numbers
            close += difflib.get_close_matches(path.stem, names)
            advice = f"{error} Did you mean {path.parent / close[0]}.py?" if close else f"{error} {WHAT_A_PROBLEM_IS}"
        elif path.suffix == ".db":
            advice = f"{path} is no problem file. A study goes after --study: `autotune show --study {word}`."
        elif path.suffix in (".cu", ".cuh", ".j2"):
            advice = f"{path} is no problem file. A kernel needs one: `autotune search PROBLEM --template {word}`."
        elif path.suffix not in ("", ".py", ".txt"):
            advice = f"{path} is no problem file. {WHAT_A_PROBLEM_IS}"
        else:
            raise
    raise InputError(advice)


def describe_error(error: BaseException, path: Path) -> str:
    """One line: the last line of `path` that ran, and the cause."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    cause = str(error).strip().partition("\n")[0][:400]
    return f"{path}{f':{lines[-1]}' if lines else ''}: {type(error).__name__}: {cause}"


@contextmanager
def blaming(path: Path, advice: str = "") -> Iterator[None]:
    """Whatever is raised inside is the fault of the user's file."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{describe_error(error, path)}{advice}") from error
