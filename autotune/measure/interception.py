"""Intercepting the ATen operations that a model or a kernel's launch calls."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class Interception(TorchDispatchMode):
    """A mode in which `run(operation, *args, **kwargs)` takes the place of each operation, from Python or C++."""

    supports_higher_order_operators = True  # or torch.cond and its like would raise

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, *args, **(kwargs or {}))


def name_of(function: object) -> str:
    """The name of a function, method or operation, without its overload and its outer underscores."""
    return str(getattr(function, "__name__", "")).partition(".")[0].strip("_")
