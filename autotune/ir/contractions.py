"""`tensordot`, and einsums that are no single product as they stand, become products of two operands."""

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from autotune.ir.fakes import aten
from autotune.ir.nodes import arguments_of, owners_in, written_in
from autotune.ir.recorder import rewrite
from autotune.ir.strides import depends_on_strides


class _Term(NamedTuple):
    tensor: Any
    letters: str


def split_contractions(graph: fx.Graph) -> None:
    nodes = [node for node in graph.nodes if node.target in (aten.einsum.default, aten.tensordot.default)]
    if not nodes or depends_on_strides(graph):
        return
    written = written_in(owners := owners_in(graph))
    for node in nodes:
        spelled = _spelled(node)
        if spelled and owners[node] not in written and (node.target is aten.tensordot.default or _is_hard(*spelled)):
            _split(node, *spelled)


def _split(node: fx.Node, given: Sequence[str], kept: str) -> None:
    def in_pairs(arguments: dict[str, Any]) -> Any:
        """In PyTorch's order, so that the cost and the roundings are the same."""
        terms = list(map(_Term, arguments.get("tensors") or (arguments["self"], arguments["other"]), given))
        path = list(arguments.get("path") or ())
        while len(terms) > 1:
            positions = sorted(path[:2]) or [0, 1]
            second, first = terms.pop(positions[1]), terms.pop(positions[0])
            product = _product(first, second, "".join(term.letters for term in terms) + kept)
            terms.insert(len(terms) if path else 0, product)
            del path[:2]
        [(result, letters)] = terms
        return result if letters == kept else result.permute([letters.index(letter) for letter in kept])

    rewrite(node, in_pairs)


def _product(first: _Term, second: _Term, needed: str) -> _Term:
    """The pair's product as (batch, m, n), where the letters that are not `needed` are summed.

    The others keep the order in which they are needed as far as they can, so that the next step may be an epilogue.
    """
    first, second = _summed(first, needed + second.letters), _summed(second, needed + first.letters)
    larger, smaller = sorted((first, second), key=lambda term: -len(term.letters))
    if set(smaller.letters) <= set(larger.letters) & set(needed):
        return _Term(aten.mul.Tensor(larger.tensor, _aligned(smaller, larger.letters)), larger.letters)
    left, right = ([it for it in dict.fromkeys(needed) if it in term.letters] for term in (first, second))
    own = sorted(
        ([it for it in one if it not in other] for one, other in ((left, right), (right, left))),
        key=lambda run: max(map(needed.index, run), default=-1),
    )
    letters = "".join([*filter(right.__contains__, left), *own[0], *own[1]])
    return _Term(aten.einsum(f"{first.letters},{second.letters}->{letters}", [first.tensor, second.tensor]), letters)


def _aligned(term: _Term, letters: str) -> Any:
    """The term as a view that broadcasts against a tensor with those letters."""
    order = [term.letters.index(letter) for letter in letters if letter in term.letters]
    tensor = term.tensor if order == sorted(order) else term.tensor.permute(order)
    for dim in (dim for dim, letter in enumerate(letters) if letter not in term.letters):
        tensor = tensor.unsqueeze(dim)
    return tensor


def _summed(term: _Term, needed: str) -> _Term:
    dims = [dim for dim, letter in enumerate(term.letters) if letter not in needed]
    return _Term(term.tensor.sum(dims), "".join(filter(needed.__contains__, term.letters))) if dims else term


def _is_hard(given: Sequence[str], kept: str) -> bool:
    """Whether neither a loop nor one matrix product computes it."""
    letters = set("".join(given))
    if letters == set(kept) or letters in map(set, given):
        return False
    if len(given) > 2 or not set(given[0]) ^ set(given[1]) <= set(kept):
        return True
    # A product's result ends in letters of one operand alone, after some of the other alone.
    sides = "".join("b" if all(letter in each for each in given) else "lr"[letter in given[1]] for letter in kept)
    return sides[-1] == "b" or sides.rstrip(sides[-1])[-1:] in ("b", "")


def _spelled(node: Any) -> tuple[list[str], str] | None:
    """The letters of each operand and of the result, with no ellipsis. None where an operand repeats a letter."""
    arguments = arguments_of(node)
    fakes = [each.meta["val"] for each in arguments.get("tensors") or node.args[:2]]
    is_float = all(fake.dtype in (torch.float32, torch.float16, torch.bfloat16) for fake in fakes)
    if len(fakes) < 2 or not is_float or sum(fake.dim() for fake in fakes) > len(string.ascii_lowercase):
        return None
    if node.target is aten.tensordot.default:
        first, second = list(string.ascii_lowercase[: fakes[0].dim()]), list(string.ascii_uppercase[: fakes[1].dim()])
        for mine, theirs in zip(arguments["dims_self"], arguments["dims_other"], strict=True):
            second[theirs] = first[mine]
        kept = "".join(letter for letter in first + second if (letter in first) != (letter in second))
        return ["".join(first), "".join(second)], kept

    inputs, arrow, kept = arguments["equation"].replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        kept = "." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    unused, given = "".join(letter for letter in string.ascii_letters if letter not in inputs), inputs.split(",")
    ranks = [fake.dim() - len(each.replace(".", "")) for fake, each in zip(fakes, given, strict=True)]
    given = [each.replace(".", unused[:rank][::-1]) for each, rank in zip(given, ranks, strict=True)]
    has_repeats = any(len(set(each)) < len(each) for each in given)
    return None if has_repeats else (given, kept.replace(".", unused[: max(ranks)][::-1]))
