"""What C++ text says about a name: where it defines, declares and tests it.

Patterns, not a parser. A declaration that they miss becomes a compiler's error, since the name is then a macro.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

COMMENT = r"//.*|/\*(?s:.*?)\*/"
LITERAL = r"""\bR"\((?s:.*?)\)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
_REST_OF_DIRECTIVE = r"(?:.*\\\n)*.*"
_VALUE = r"(?:[^,;(){}]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*"
_TEMPLATE_HEAD = r"\btemplate\s*<(?:[^<>]|<[^<>]*>)*>"
_NO_TYPE = r"(?:return|case|else|do|sizeof|new|const|volatile|and|or|not)\b"
_POINTEE = r"(?:const\s+\w+|float\d?|double\d?|int\d?|char|bool|void|auto|\w+_t|Element|B?Float16|__half|__nv_bfloat16)"
_INDICES = {"threadIdx", "blockIdx", "blockDim", "gridDim"}


@dataclass(frozen=True)
class Definition:
    at: int
    value: str
    value_at: int
    is_macro: bool = False


class Code:
    """C++ to search for names. Positions count from the start of `text`, which has the lines of what was given."""

    def __init__(self, text: str, macro: str) -> None:
        """Leaves out comments, literals, and the lines that the preprocessor skips once `macro` is defined."""
        self.text = "\n".join(_compiled_lines(bare(text), macro))
        # What is left reads as statements: a macro's body, but not its name.
        directive = rf"^[ \t]*#[ \t]*(?:define[ \t]+\w+|{_REST_OF_DIRECTIVE})"
        statements = re.sub(directive, _blank, self.text, flags=re.MULTILINE)
        # A template parameter's default defines nothing.
        self._statements = re.sub(_TEMPLATE_HEAD, lambda head: re.sub(r"=[^,>]*", _blank, head[0]), statements)

    def line(self, at: int) -> int:
        """The line of a position, from 0."""
        return self.text.count("\n", 0, at)

    def mentions(self, name: str) -> list[int]:
        return _starts(rf"(?<![.\w])(?<!->)(?<!::)({name})\b", self.text)

    def conditions(self, name: str) -> list[int]:
        """Where `#if` and its kin ask about it."""
        return _starts(rf"#[ \t]*(?:el)?if(?:.*\\\n)*?.*?\b({name})\b", self.text)

    def tests_of_presence(self, name: str) -> list[int]:
        return _starts(rf"(?:#[ \t]*ifn?def\s+|\bdefined\b[\s(]*)({name})\b", self.text)

    def own_guards(self, name: str) -> list[int]:
        """Those tests of its presence that only give it a default."""
        return _starts(rf"(?:ifndef\s+|![ \t]*defined\b[\s(]*)({name})[\s)]*#[ \t]*define[ \t]+{name}\b", self.text)

    def uses(self, name: str) -> set[int]:
        """Where its value is read."""
        defined = (definition.at for definition in self.definitions(name))
        return set(self.mentions(name)) - {*defined, *self.tests_of_presence(name), *self.removals(name)}

    def removals(self, name: str) -> list[int]:
        return _starts(rf"#[ \t]*undef\s+({name})\b", self.text)

    def kernel_parameters(self, name: str) -> list[int]:
        """Where it is a template parameter of a `__global__` function."""
        heads = re.finditer(rf"{_TEMPLATE_HEAD}(?=[^;{{]*\b__global__\b)", self._statements)
        return [head.start() + at for head in heads for at in _starts(rf"\w\s+({name})\s*[,>]", head[0])]

    def declarations(self, name: str) -> list[int]:
        """Those with no value: parameters, members and variables."""
        declared = rf"\b(?:(?!{_NO_TYPE})[A-Za-z_]\w*\s+(?:\w+\s*,\s*)*|{_POINTEE}\s*[*&]+\s*)({name})\s*[,;)>\[]"
        return _starts(declared, self._statements)

    def definitions(self, name: str) -> list[Definition]:
        macros = re.finditer(rf"#[ \t]*define[ \t]+({name})\b({_REST_OF_DIRECTIVE})", self.text)
        forms = (
            rf"(?<![.\w])(?<!->)({name})\s*=(?!=)({_VALUE})",
            rf"\bconst(?:expr)?\s[\w\s:]*(?:={_VALUE},)?\s*\b({name})\s*[{{(]({_VALUE})[}})]\s*[;,]",
            rf"\benum\b[^;{{]*\{{(?:[^}}]*,)?\s*({name})()\s*[,}}]",
        )
        others = (found for form in forms for found in re.finditer(form, self._statements))
        return [
            *(Definition(found.start(1), found[2], found.start(2), is_macro=True) for found in macros),
            *(Definition(found.start(1), found[2], found.start(2)) for found in others),
        ]

    def constants(self, name: str) -> set[tuple[int, tuple[str, ...]]]:
        """Its definitions that depend on no parameter or index: the place of each among them, and all that it uses."""
        if re.search(rf"(?:\+\+|--)\s*{name}\b|\b{name}\s*(?:\+\+|--|(?:[-+*/%&|^]|<<|>>)=)", self._statements):
            return set()
        uses = (self._used_by(definition) for definition in self.definitions(name))
        return {(position, texts) for position, texts in enumerate(uses) if texts}

    def _used_by(self, definition: Definition) -> tuple[str, ...] | None:
        texts, seen = [definition.value], set()
        for text in texts:
            for word in re.findall(r"(?<![.\w])[A-Za-z_]\w*", text):
                if word not in seen:
                    seen.add(word)
                    if word in _INDICES or self.declarations(word):
                        return None
                    texts += [each.value for each in self.definitions(word)]
        return tuple(texts)


class Constants:
    """The macros and constants of a file, which its head may name."""

    def __init__(self, text: str) -> None:
        self._code = Code(text, macro="")

    def names(self) -> list[str]:
        written = r"#[ \t]*define[ \t]+(\w+)[ \t]+\S|\bconstexpr\b[\w\s:]*\s(\w+)\s*="
        return list(dict.fromkeys(macro or other for macro, other in re.findall(written, self._code.text)))

    def __contains__(self, name: str) -> bool:
        return name.isidentifier() and name in self.names()

    def number(self, name: str) -> int | float | None:
        """Its value, if that is one number, written out."""
        values = {re.sub(r"(?<=[\d.])[uUlLfF]+\b", "", each.value.strip()) for each in self._code.definitions(name)}
        try:
            [number] = map(ast.literal_eval, values)
        except (ValueError, SyntaxError):
            return None
        return number if isinstance(number, int | float) else None


def bare(text: str) -> str:
    """With spaces for its comments and literals."""
    return re.sub(f"{LITERAL}|{COMMENT}", _blank, text)


def without_comments(text: str) -> str:
    return re.sub(f"({LITERAL})|{COMMENT}", lambda found: found[1] or _blank(found), text)


def _compiled_lines(text: str, macro: str) -> Iterator[str]:
    present = rf"defined\b[ (]*{macro}\b[ )]*"
    truths: list[bool | None] = []  # of the branches around a line; None where only the compiler knows
    for line in text.split("\n"):
        directive = " ".join(line.strip()[1:].split()) if line.lstrip().startswith("#") else ""
        if directive.startswith("endif"):
            truths = truths[:-1]
        elif directive.startswith(("else", "elif")) and truths:
            truths[-1] = False if truths[-1] else None
        yield "" if False in truths else line
        if re.fullmatch(rf"ifndef {macro}|if[ (]*![ (]*{present}|if 0", directive):
            truths.append(False)
        elif directive.startswith("if"):
            truths.append(True if re.fullmatch(rf"ifdef {macro}|if[ (]+{present}", directive) else None)


def _blank(found: re.Match[str]) -> str:
    return re.sub(r".", " ", found[0])


def _starts(pattern: str, text: str) -> list[int]:
    return [found.start(1) for found in re.finditer(pattern, text)]
