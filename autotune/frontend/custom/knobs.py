"""How a knob reaches a user's CUDA: through Jinja or a launch, as its definition's value, or as `-D` would set it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from autotune.errors import InputError
from autotune.frontend.custom.cpp import COMMENT, LITERAL, Code, Definition
from autotune.frontend.custom.headers import Line
from autotune.frontend.custom.template import Template
from autotune.fusion.space import Config, Knob, KnobValue

Lines = list[Line]
_JINJA = r"\{\{(?s:.*?)\}\}|\{%(?s:.*?)%\}"
_OFF, _ON = (0, "false"), (1, "true")


def with_values(template: Template, lines: Lines, config: Config) -> Lines:
    """Gives each knob's definitions its value, wherever there is no Jinja to do that."""
    for name in (knob.name for knob in template.knobs):
        is_off = config[name] in _OFF and _is_switch(lines, name)
        code = _code(lines, "" if is_off else name)
        constants = {position for position, _ in code.constants(name)}
        definitions = [it for at, it in enumerate(code.definitions(name)) if it.is_macro or at in constants]
        for definition in sorted(definitions, key=lambda each: -each.at):
            if template.is_plain or lines[code.line(definition.at)].header:
                lines = _redefined(lines, code, definition, None if is_off else _spelled(config[name]))
    return lines


def macros(template: Template, config: Config, rendered: Callable[[Config], Lines]) -> dict[str, str]:
    """The knobs that the code uses and does not declare. Refuses one that would not have its value there."""
    lines, found = rendered(config), {}
    for knob in template.knobs:
        name, value, code = knob.name, config[knob.name], _code(lines, knob.name)
        for at, mistake in _mistakes(template, name, code, _at_other_values(knob, config, rendered)):
            line = lines[code.line(at)]
            file = template.path.parent / line.header if line.header else template.path
            raise InputError(f"{file}:{line.number}: {mistake}")
        is_declared, is_switch = bool(code.definitions(name) or code.declarations(name)), _is_switch(lines, name)
        is_handed_over = _has(name, _launches(template), in_jinja(template))
        if not (is_switch or is_handed_over or _is_read(template, name, value, code)):
            raise template.mistake(name, f"the knob {name} reaches neither the code nor a launch. Use it, or drop it.")
        if is_switch and template.is_plain and not all(each in _OFF + _ON for each in (value, *knob.values)):
            raise template.mistake(name, f"the code asks only whether {name} is defined, so its values are 0 and 1.")
        if code.mentions(name) and not is_declared and not (is_switch and (not value or value in _OFF)):
            found[name] = _spelled(value)
    return found


def in_jinja(template: Template) -> str:
    return "" if template.is_plain else " ".join(re.findall(_JINJA, _without_comments(template)))


def _spelled(value: KnobValue) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _redefined(lines: Lines, code: Code, definition: Definition, value: str | None) -> Lines:
    """With no value, a macro is left undefined."""
    old = definition.value
    if old.startswith("(") if definition.is_macro else not old.strip():  # it takes arguments, or is an enum's
        return lines
    start = definition.value_at + (len(old) - len(old.lstrip())) * bool(old.strip())
    end, gap = start + len(old.strip()), " " * (not old.strip())
    before, after = (at - code.text.rfind("\n", 0, at) - 1 for at in (start, end))
    first, last = code.line(start), code.line(end)
    text = "" if value is None else f"{lines[first].text[:before]}{gap}{value}"
    return [*lines[:first], lines[first]._replace(text=text + lines[last].text[after:]), *lines[last + 1 :]]


def _is_read(template: Template, name: str, value: KnobValue, code: Code) -> bool:
    """Whether the CUDA gets the knob's value, and reads it. Under Jinja, it may do so only for other knobs' values."""
    definitions = code.definitions(name)
    if not (definitions or code.declarations(name) or template.is_plain):
        return _has(name, _without_comments(template)) or bool(code.uses(name))
    is_set = any(each.value.strip() == _spelled(value) for each in definitions)
    return bool(code.uses(name) and (is_set or not (definitions or code.declarations(name))))


def _mistakes(template: Template, name: str, code: Code, others: Iterable[Code]) -> Iterator[tuple[int, str]]:
    definitions, constants = code.definitions(name), code.constants(name)
    for other in others if constants else ():
        constants &= other.constants(name)
    for position, _ in sorted(constants):
        remedy = f"Write `#define {name} 1`, or" if template.is_plain else f"Give it the value {{{{ {name} }}}}, or"
        remedy += " remove this definition: the knob is then a macro."
        yield definitions[position].at, f"{name} is a knob, but has one value here, whatever the knob's. {remedy}"

    called = (launch.get("kernel") or launch["function"] for launch in _all_launches(template))
    if not (_has(name, in_jinja(template), *called) or (template.is_plain and definitions)):
        for at in code.kernel_parameters(name):
            yield at, f'{name} is a knob, but no launch gives it to this parameter, as in kernel = "name<{name}>".'
    if not any(definition.is_macro for definition in definitions):
        for at in code.conditions(name) if definitions or code.declarations(name) else ():
            remedy = "Make it a #define." if template.is_plain else f"Write {{{{ {name} }}}}."
            yield at, f"the preprocessor cannot see {name}, which this file declares in C++. {remedy}"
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
    return bool(set(code.tests_of_presence(name)) - set(code.own_guards(name))) and not code.uses(name)


def _code(lines: Lines, macro: str) -> Code:
    return Code("\n".join(line.text for line in lines), macro)


def _launches(template: Template) -> str:
    values = [value for launch in _all_launches(template) for value in launch.values()]
    return str([*values, *(table.get("workspace") for table in template.tables)])


def _all_launches(template: Template) -> Sequence[dict[str, str]]:
    return [launch for table in template.tables for launch in table["launch"]]


def _without_comments(template: Template) -> str:
    """Jinja's statements count even in a comment of C++."""
    return re.sub(
        rf"({_JINJA}|{LITERAL})|\{{#(?s:.*?)#\}}|({COMMENT})",
        lambda found: found[1] or " ".join(["", *re.findall(r"\{%(?s:.*?)%\}", found[2] or "")]) + " ",
        template.body,
    )


def _has(name: str, *texts: str) -> bool:
    return any(re.search(rf"(?<![.\w]){name}\b", text) for text in texts)
