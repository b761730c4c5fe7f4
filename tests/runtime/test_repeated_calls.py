"""A call that is like an earlier one skips checks. Any other must get them all."""

import contextlib

import pytest
import torch
from torch import nn

from autotune import runtime
from tests.helpers.harness import Export, layouts_of, problem_of

INPUT = "torch.randn(int(torch.randint(3, 9, (), device='cpu')), 2, 4, 8)"


@pytest.fixture(scope="module")
def built(device):
    return Export(problem_of("(x * self.w).tanh()", INPUT, "self.w = nn.Parameter(torch.randn(8))"), device)


@pytest.fixture
def export(built):
    """An export that remembers its inputs."""
    export = built.reset()
    for _ in range(4):
        export.ours(*export.inputs)
    return export


def globals_of(export):
    return export.model_class.forward.__globals__


def test_a_like_call_is_not_checked_again(export, monkeypatch):
    for name in ("shape_of", "require_eager_call", "dense"):
        monkeypatch.setitem(globals_of(export), name, lambda *_: pytest.fail("it was checked again"))
    x = torch.randn_like(export.inputs[0])
    torch.testing.assert_close(export.ours(x), export.model(x))


def test_other_sizes_strides_and_alignments(export):
    [x] = export.inputs
    for other in (*reversed(layouts_of(x)), x[:2], x[:1], x):
        for _ in range(5):
            torch.testing.assert_close(export.ours(other), export.model(other), check_stride=True)


def test_a_tensor_that_is_changed_in_place(export):
    x = export.inputs[0].clone()
    export.ours(x)
    with pytest.raises(ValueError, match="x to be"):
        export.ours(x.transpose_(1, 2))
    export.ours.w.data = export.ours.w.data.double()
    with pytest.raises(ValueError, match="found torch.float64"):
        export.ours(*export.inputs)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_raises(export):
    [x] = export.inputs
    with pytest.raises(RuntimeError, match="NestedTensor"):
        export.ours(torch.nested.nested_tensor([*x]))
    export.ours.w = nn.Parameter(torch.nested.nested_tensor([x[0, 0, 0]]))
    with pytest.raises(RuntimeError, match="NestedTensor"):
        export.ours(x)


def test_a_stage_checks_the_sizes_and_the_device_that_it_is_given(export):
    [x], [kernel] = export.inputs, export.candidates
    run = globals_of(export)[kernel.function]
    for device, batch in ((x.device, len(x) + 1), (torch.device("meta"), len(x))):
        with pytest.raises(ValueError, match="where it found"):
            run(device, x, export.ours.w, batch)


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_a_hook_on_the_whole_takes_the_usual_way(export, kind):
    calls = []
    with getattr(export.ours, f"register_{kind}_hook")(lambda *_: calls.append(kind)):
        out = export.ours(*export.inputs)
    assert calls if "forward" in kind else "BackwardHook" in out.grad_fn.name()


def test_global_hooks_and_patches_of_the_call_take_effect(export, monkeypatch):
    with nn.modules.module.register_module_forward_hook(lambda *_: "hooked"):
        assert export.ours(*export.inputs) == "hooked"
    for name in ("__call__", "_call_impl"):
        with monkeypatch.context() as patches:
            patches.setattr(nn.Module, name, lambda *_: "patched")
            assert export.ours(*export.inputs) == "patched"
    for name in ("_compiled_call_impl", "_call_impl"):
        with monkeypatch.context() as patches:
            patches.setitem(vars(export.ours), name, lambda *_: "patched")
            assert export.ours(*export.inputs) == "patched"


def test_a_launch_goes_to_its_own_gpu_and_that_ones_stream(monkeypatch):
    current, launches = [0], []

    @contextlib.contextmanager
    def on_device(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(runtime, "_current_gpu", lambda: current[-1])
    monkeypatch.setattr(runtime, "_current_stream", lambda index: 100 + index)
    monkeypatch.setattr(torch.cuda, "device", on_device)
    kernel, devices = runtime.Kernel({}, ""), [torch.device("cuda", index) for index in range(2)]
    for device in devices:
        kernel.entries[device] = lambda *given, on=device.index: launches.append((on, current[-1], *given)), None
    for index in (0, 0, 1, 1, 0):
        kernel.launch(devices[index], 7)
        assert launches.pop() == (index, index, (7,), 0, 100 + index)
