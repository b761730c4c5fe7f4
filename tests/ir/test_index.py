"""The arithmetic of sizes and indices, on which views and vector loads rest."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.ir.loops.index import Index, flattened, unflattened
from autotune.ir.loops.sizes import plus, quotient, times


def test_sizes_are_compared_as_polynomials():
    assert times("(-2) + h", "2*w") == plus("2*h*w", "-4*w")
    assert quotient(times("h - 2", "w - 2", 6), "2*w - 4") == plus("3*h - 6")
    assert quotient("6 * batch", 4) is None and quotient("batch // 2", "batch") is None


def test_a_reshape_and_its_inverse_cancel():
    flat = Index.variable("row", "batch * 8") * 96 + Index.variable("k", 96)
    assert flattened(unflattened(flat, ("batch", 32, 4, 6)), ("batch", 32, 4, 6)) == flat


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
    indices = unflattened(Index.variable("i", tensor.numel()), shape)
    for dim, start, old, new in undo:
        indices = list(unflattened(flattened(indices, new), old))
        indices[0], indices[dim] = indices[dim], indices[0]
        indices[dim] += start
        shape = [*old]
        shape[0], shape[dim] = shape[dim], shape[0]
        shape[dim] += start
    offset = flattened(indices, shape)
    code = offset.text(str).replace("/", "//")
    found = [eval(code, {"natural": int, "int64_t": int, "i": i}) for i in range(tensor.numel())]
    assert found == tensor.flatten().tolist()

    step, multiples = offset.along("i")
    if step in (0, 1) and not any(size % 4 for size in multiples):
        for first, e in itertools.product(range(0, len(found) - 3, 4), range(4)):
            assert found[first + e] == found[first] + e * step and (step == 0 or found[first] % 4 == 0)
