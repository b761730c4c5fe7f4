"""Respelling what a host's compiler cannot read, with the macros of templates/custom/platforms.h."""

import re
from collections.abc import Iterator, Mapping, Sequence

from autotune.frontend.custom.cpp import bare, without_comments
from autotune.frontend.custom.headers import INCLUDE, Line

_ALIGNED = r"(?:(?:__align__|alignas|__attribute__)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\s+)"
_DYNAMIC_SHARED = re.compile(
    rf"\b(?:extern\s+{_ALIGNED}?__shared__|__shared__\s+extern)\s+{_ALIGNED}?"
    r"(?P<type>[\w:<> ]+?)\s+(?P<name>\w+)\s*\[\s*\]"
)
# On the host `__shared__` is `static`, which may not stand twice, nor before `alignas`.
_SHARED = re.compile(
    rf"\b(?P<static>static\s+(?:volatile\s+)?)?(?P<word>__shared__)[ \t]+(?P<next>static\b|(?=alignas){_ALIGNED})?"
)
_KERNEL = r"(?<![\w:#])[\w:#]+\s*(?:<(?:[^<>;]|<(?:[^<>;]|<[^<>;]*>)*>)*>)?"
_LAUNCH = re.compile(rf"{_KERNEL}[\s\\]*<<<(?P<configuration>[^;]*?)>>>(?=[\s\\]*\()")
_OF_THE_RUNTIME = ("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h")
_BINDINGS = re.compile(r"torch/(extension|all|torch|library|python)\.h|pybind11/.*")
_NO_BINDINGS = '#error "a kernel is built without torch. Put this and what needs it under #ifndef AUTOTUNE."'


def for_any_platform(lines: Sequence[Line], macros: Mapping[str, str]) -> list[Line]:
    """`macros` are the knobs that are defined before the code."""
    text = "\n".join(line.text for line in lines)
    for start, end, new in sorted(_respellings(bare(text)), reverse=True):
        text = text[:start] + new + text[end:]
    respelled = []
    for line, written, code in zip(lines, text.split("\n"), without_comments(text).split("\n"), strict=True):
        included = INCLUDE.match(code)
        parts = [*_include(included, macros), written[included.end() :]] if included else [written]
        respelled += [line._replace(text=part) for part in parts]
    return respelled


def _respellings(code: str) -> Iterator[tuple[int, int, str]]:
    """Spans, and what takes their place. No line is added or lost."""
    for found in _DYNAMIC_SHARED.finditer(code):
        yield found.start(), found.start(), "ONLY_ON_GPU("
        yield found.end(), found.end(), f") DYNAMIC_SHARED_ON_HOST({found['name']}, {found['type']})"
    for found in (each for each in _SHARED.finditer(code) if each["static"] or each["next"]):
        yield *found.span("word"), "ONLY_ON_GPU(__shared__)"
        if "static" not in (found["static"] or found["next"]):
            yield found.end(), found.end(), "ONLY_ON_HOST(static) "
    for found in _LAUNCH.finditer(code) if "<<<" in code else ():
        start, end = found.span("configuration")
        yield found.start(), found.start(), "LAUNCH " if _names_a_stream(found["configuration"]) else "LAUNCH_ASTRAY "
        yield start - 3, start, " CONFIGURED("
        yield end, end + 3, ")"


def _names_a_stream(configuration: str) -> bool:
    count = 1
    while count:
        configuration, count = re.subn(r"\([^()]*\)|\{[^{}]*\}", "", configuration)
    return any(each.strip() not in ("0", "NULL", "nullptr") for each in configuration.split(",")[3:])


def _include(included: re.Match[str], macros: Mapping[str, str]) -> list[str]:
    """The code stands in a namespace, and a library's header must not. Nor may a knob hide one of its names."""
    if (name := included["name"][1:-1]) in _OF_THE_RUNTIME:
        directive = ["#ifdef __CUDACC__", included[0], "#endif"]
    else:
        directive = [_NO_BINDINGS if _BINDINGS.fullmatch(name) else included[0]]
    hidden, defined = (f"#undef {name}" for name in macros), (f"#define {name} {it}" for name, it in macros.items())
    return ["}", *hidden, *directive, *defined, "namespace custom {"]
