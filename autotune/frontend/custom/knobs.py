"""How a knob reaches a user's CUDA: through Jinja, through a launch, or as the macro that `-D` would set."""

import re
from collections.abc import Callable, Iterable, Iterator

from autotune.errors import InputError
from autotune.frontend.custom.cpp import COMMENT, LITERAL, Code
from autotune.frontend.custom.template import Template
from autotune.fusion.space import Config, Knob, KnobValue

Lines = list[tuple[str, int]]  # rendered, each with its number in the template's file
_JINJA = r"\{\{(?s:.*?)\}\}|\{%(?s:.*?)%\}"


def macros(template: Template, config: Config, rendered: Callable[[Config], Lines]) -> dict[str, KnobValue]:
    """The knobs that the code uses and does not declare. Refuses one that would not have its value there."""
    lines, found = rendered(config), {}
    for knob in template.knobs:
        name, value, code = knob.name, config[knob.name], _code(lines, knob.name)
        for at, mistake in _mistakes(template, name, code, _at_other_values(knob, config, rendered)):
            raise InputError(f"{template.path}:{lines[code.line(at)][1]}: {mistake}")
        is_declared = bool(code.definitions(name) or code.declarations(name))
        texts = [_launches(template), _in_jinja(template), "" if is_declared else _without_comments(template)]
        if not _has(name, *texts):
            raise template.mistake(name, f"the knob {name} reaches neither the code nor a launch. Use it, or drop it.")
        if code.mentions(name) and not is_declared and (value or not _is_switch(lines, name)):
            found[name] = int(value) if isinstance(value, bool) else value
    return found


def _mistakes(template: Template, name: str, code: Code, others: Iterable[Code]) -> Iterator[tuple[int, str]]:
    definitions, constants = code.definitions(name), code.constants(name)
    for other in others if constants else ():
        constants &= other.constants(name)
    for position, _ in sorted(constants):
        remedy = f"Give it the value {{{{ {name} }}}}, or remove this definition: the knob is then a macro."
        yield definitions[position].at, f"{name} is a knob, but has one value here, whatever the knob's. {remedy}"

    if not _has(name, _in_jinja(template), *(launch["kernel"] for launch in template.declared["launch"])):
        for at in code.kernel_parameters(name):
            yield at, f'{name} is a knob, but no launch gives it to this parameter, as in kernel = "name<{name}>".'
    if not any(definition.is_macro for definition in definitions):
        for at in code.conditions(name) if definitions or code.declarations(name) else ():
            yield at, f"the preprocessor cannot see {name}, which this file declares in C++. Write {{{{ {name} }}}}."
        for at in code.removals(name):
            if at < code.mentions(name)[-1]:
                yield at, f"{name} is a knob, and loses its value here."


def _at_other_values(knob: Knob, config: Config, rendered: Callable[[Config], Lines]) -> Iterator[Code]:
    value = config[knob.name]
    for other in [each for each in knob.values if each != value] or [2 * value or 1]:
        try:
            yield _code(rendered({**config, knob.name: other}), knob.name)
        except InputError:  # the constraints may rule this one out
            yield _code([], knob.name)


def _is_switch(lines: Lines, name: str) -> bool:
    """The code asks only whether it is defined, as in `#ifdef FAST`."""
    code = _code(lines, macro="")
    return code.mentions(name) == code.tests_of_presence(name)


def _code(lines: Lines, macro: str) -> Code:
    return Code("\n".join(line for line, _ in lines), macro)


def _launches(template: Template) -> str:
    values = [value for launch in template.declared["launch"] for value in launch.values()]
    return str([*values, template.declared.get("workspace")])


def _in_jinja(template: Template) -> str:
    return " ".join(re.findall(_JINJA, _without_comments(template)))


def _without_comments(template: Template) -> str:
    """Jinja's statements count even in a comment of C++."""
    return re.sub(
        rf"({_JINJA}|{LITERAL})|\{{#(?s:.*?)#\}}|({COMMENT})",
        lambda found: found[1] or " ".join(["", *re.findall(r"\{%(?s:.*?)%\}", found[2] or "")]) + " ",
        template.body,
    )


def _has(name: str, *texts: str) -> bool:
    return any(re.search(rf"(?<![.\w]){name}\b", text) for text in texts)
