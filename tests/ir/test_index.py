"""The arithmetic of sizes and indices, on which views and vector loads rest."""

import itertools
import math
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from autotune.ir.from_sympy import from_sympy
from autotune.ir.loops.index import Bound, Index, flattened, meets_all, unflattened
from autotune.ir.sizes import Expression, Function, plus, quotient, symbols_in, times, value_at

H, W = map(Expression.of, "hw")


def test_sizes_are_compared_as_polynomials():
    assert times(plus(-2, H), times(2, W)) == plus(times(2, H, W), times(-4, W))
    assert quotient(times(plus(H, -2), plus(W, -2), 6), plus(times(2, W), -4)) == plus(times(3, H), -6)
    assert quotient(times(6, H), 4) is None and quotient(Expression.of(Function("//", (H, 2))), H) is None


@pytest.mark.parametrize(
    "formula",
    [
        "(h - 3) * (w + 1) ** 2 - h",
        "-(h // 2) * w + (h + 1) % 3",
        "torch.sym_max(h - 9, 0) - torch.sym_min(w, 5)",
        "math.floor(h * 1.5) + math.ceil(w / 4) + round(h / 3)",
        "torch.sym_sqrt(torch.sym_float(h)) / (1 - w) ** 2",
        "torch.sym_not((h > 9) & ((w != 4) | (h % 2 == 0)))",
    ],
)
def test_a_symbolic_number_and_its_source_have_pythons_value(formula):
    env = ShapeEnv()
    sizes = {name: env.create_unbacked_symint() for name in "hw"}
    names = {size.node.expr: name for name, size in sizes.items()}
    ours = from_sympy(eval(formula, globals(), sizes).node.expr, names)
    assert symbols_in([ours]) == {"h", "w"}
    for at in ({"h": 7, "w": 4}, {"h": 12, "w": 9}, {"h": 11, "w": 4}):
        wanted = pytest.approx(eval(formula, globals(), at))
        assert value_at(ours, at) == wanted and eval(repr(ours), {"math": math, "operator": operator}, at) == wanted


def test_a_reshape_and_its_inverse_cancel():
    flat = Index.variable("row", times(H, 8)) * 96 + Index.variable("k", 96)
    assert flattened(unflattened(flat, (H, 32, 4, 6)), (H, 32, 4, 6)) == flat


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([1, 2, 3, 4, 6, 8]), min_size=1, max_size=3), st.data())
def test_an_index_finds_the_element_that_pytorch_finds(shape, data):
    tensor = torch.arange(times(*shape)).view(shape)
    undo = []
    for _ in range(3):
        dim = data.draw(st.integers(0, tensor.dim() - 1))
        start = data.draw(st.sampled_from([0, tensor.shape[dim] // 2]))
        tensor = tensor.narrow(dim, start, tensor.shape[dim] - start).transpose(0, dim)
        undo.insert(0, (dim, start, tensor.shape, shape := data.draw(st.permutations(tensor.shape))))
        tensor = tensor.reshape(shape)
    indices = unflattened(Index.variable("i", tensor.numel()), tuple(shape))
    for dim, start, old, new in undo:
        indices = list(unflattened(flattened(tuple(indices), tuple(new)), tuple(old)))
        indices[0], indices[dim] = indices[dim], indices[0]
        indices[dim] += start
        shape = [*old]
        shape[0], shape[dim] = shape[dim], shape[0]
        shape[dim] += start
    offset = flattened(tuple(indices), tuple(shape))
    code = offset.text(str).replace("/", "//")
    found = [eval(code, {"natural": int, "int64_t": int, "i": i}) for i in range(tensor.numel())]
    assert found == tensor.flatten().tolist()

    step, multiples = offset.along("i")
    if step in (0, 1) and not any(size % 4 for size in multiples):
        for first, e in itertools.product(range(0, len(found) - 3, 4), range(4)):
            assert found[first + e] == found[first] + e * step and (step == 0 or found[first] % 4 == 0)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([1, 2, 3, 4]), min_size=1, max_size=3).map(tuple), st.data())
def test_a_loop_that_is_said_to_meet_all_indices_does(shape, data):
    count = times(*shape)
    digits = [*unflattened(Index.variable("i", count), shape), *unflattened(Index.variable("i", count), shape[::-1])]
    assert meets_all(list(map(Bound, digits, shape)))
    bounds = []
    for _ in range(data.draw(st.integers(1, 2))):
        terms = data.draw(st.lists(st.tuples(st.sampled_from(digits), st.sampled_from([1, -1, 2, 3])), max_size=2))
        index = sum((digit * weight for digit, weight in terms), Index(constant=data.draw(st.integers(-1, 2))))
        bounds.append(Bound(index, data.draw(st.integers(1, 4))))
    if meets_all(bounds):
        codes = [bound.index.text(str).replace("/", "//") for bound in bounds]
        met = {tuple(eval(code, {"natural": int, "int64_t": int, "i": i}) for code in codes) for i in range(count)}
        assert met >= set(itertools.product(*(range(bound.size) for bound in bounds)))
