"""Putting templates in the place of layers in Dynamo's graph. The model itself is not touched."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar

from autotune.frontend.custom.expressions import is_mentioned
from autotune.frontend.custom.layers.calls import Call, Kind, calls_in, name_of
from autotune.frontend.custom.layers.guards import has, mentions
from autotune.frontend.custom.layers.replacement import Describe, Replacement
from autotune.frontend.custom.layers.tracing import Layer, UnfitError
from autotune.frontend.custom.template import Template
from autotune.frontend.live.segments import extracted
from autotune.ir.fakes import storage_of
from autotune.ir.graph import leaves_of
from autotune.ir.nodes import ORIGIN

_TRACED_THROUGH = ("tag_activation_checkpoint", "autograd_function_apply")
_MARKS = (*ORIGIN, "recompute", "ac_graph_id")  # the last two are a checkpoint's
_NUMBERS = (torch.SymFloat, torch.SymBool)


class Replacer:
    def __init__(self, templates: Mapping[Kind, Template], describe: Describe, *, on_gpu: bool) -> None:
        self._templates, self._describe, self._on_gpu = templates, describe, on_gpu
        self._made: dict[str, Replacement] = {}

    def replace_in(self, module: fx.GraphModule, within: str = "") -> Iterator[tuple[Call, str | None]]:
        """Gives each call that has a template, with what kept that out, if anything did.

        The graph may be `within` an operator that PyTorch runs.
        """
        replaced: dict[fx.Node, str] = {}  # to the name of its layer
        for call, nodes in calls_in(module.graph).items():
            if template := self._templates.get(call.kind):
                try:
                    if outer := within or replaced.get(nodes[0]):
                        raise UnfitError(f"is called inside {outer}")
                    self._replace(module, call, nodes, template)
                except UnfitError as obstacle:
                    yield call, str(obstacle)
                else:
                    replaced |= dict.fromkeys(nodes, f"{name_of(call.kind)}, which has its own template")
                    yield call, None
        for name, node in {each.target: each for each in module.graph.find_nodes(op="get_attr")}.items():
            if isinstance(part := getattr(module, name, None), fx.GraphModule):
                holders = (str(user.target) for user in node.users if str(user.target) not in _TRACED_THROUGH)
                yield from self.replace_in(part, next(holders, within))
        module.recompile()

    def _replace(self, module: fx.GraphModule, call: Call, nodes: list[fx.Node], template: Template) -> None:
        values = _symbolic(nodes)
        if any(torch.is_tensor(each) and type(each) is not FakeTensor for each in values):
            raise UnfitError("takes a tensor subclass, or runs under torch.func")
        if any(map(free_unbacked_symbols, values)):
            raise UnfitError("has a size or a number that depends on data")
        if call.returned is None or not set(call.returned) <= set(nodes):
            raise UnfitError("is not whole in one graph")
        if call.is_outdated():
            raise UnfitError("has an argument or a result that the model later reshapes or detaches in place")
        nodes = _with_floats_fixed(nodes)
        own = set(nodes)
        operands = list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in own))
        tensors = [node for node in operands if torch.is_tensor(_fake(node))]
        sizes = [node for node in operands if isinstance(_fake(node), torch.SymInt | int)]
        results = _results(call.returned, nodes)
        named = {id(fake) for fake in call.named.values()}
        if len(tensors) + len(sizes) < len(operands) or any(id(_fake(node)) not in named for node in tensors):
            raise UnfitError("reads a tensor that is neither its own nor an argument")
        memory = [storage_of(_fake(node)) for node in results]
        if len(set(memory) - {storage_of(_fake(node)) for node in tensors}) < len(memory):
            raise UnfitError("returns a view of an argument or of another result")
        if self._on_gpu and not all(_fake(node).is_cuda for node in results):
            raise UnfitError("runs on the CPU, in a graph that runs on a GPU")

        part = extracted(module, [*tensors, *sizes], nodes, results)
        replacement = self._replacement(call, template, part, tensors, sizes, results)

        def replaced_layer(tensors: Sequence[torch.Tensor], sizes: Sequence[Any]) -> Sequence[torch.Tensor]:
            return replacement(tensors, sizes)

        with module.graph.inserting_before(nodes[-1].next):
            made = module.graph.call_function(replaced_layer, (tensors, sizes))
            made.meta |= {key: value for key, value in results[0].meta.items() if key in _MARKS}
            for at, result in enumerate(results):
                picked = module.graph.call_function(operator.getitem, (made, at))
                picked.meta |= made.meta | {"example_value": _fake(result)}
                result.replace_all_uses_with(picked, lambda user: user > made)
        for node in reversed(nodes):
            if not node.users:  # the rest only give sizes
                module.graph.erase_node(node)

    def _replacement(
        self, call: Call, template: Template, part: fx.GraphModule, *nodes: Sequence[fx.Node]
    ) -> Replacement:
        tensors, sizes, results = ([_fake(node) for node in each] for each in nodes)
        texts = [mentions(each) for each in (template, template.backward) if each]
        words = set(re.findall(r"\w+", " ".join([*texts, *template.declared.get("saved", {}).values()])))
        numbers, positions, size_positions = call.attributes(guarded=words), dict[str, int](), dict[str, int]()
        places = {key: at for keys in (map(id, tensors), map(str, sizes)) for at, key in enumerate(keys)}
        for name, given in call.named.items():
            if torch.is_tensor(given):
                if id(given) in places:
                    positions[name] = places[id(given)]
            elif isinstance(given, torch.SymInt) and str(given) in places:
                size_positions[name] = places[str(given)]
            elif given is None:
                if any(has(text, re.escape(name)) for text in texts):
                    raise UnfitError(f"has None for {name}")
            elif type(given) in (int, float, bool) or words.issuperset(re.findall(r"\w+", name)):
                numbers[name] = guard_scalar(given)
        differentiable = [fake.requires_grad for fake in results]
        has_backward = call.is_grad_enabled and any(differentiable)
        needing = [at for at, fake in enumerate(tensors) if has_backward and fake.requires_grad]
        layouts = [(fake.shape, fake.stride(), fake.dtype, fake.device) for fake in tensors]
        used = {name: value for name, value in numbers.items() if is_mentioned(name, words)}
        names = positions, size_positions, used
        key = repr([id(template), self._describe(part), layouts, sizes, names, needing, differentiable, call.autocast])
        if key not in self._made:
            layer = Layer(part, tensors, sizes, positions, numbers, call.autocast, template)
            kind = name_of(call.kind)
            self._made[key] = Replacement(layer, kind, size_positions, needing, differentiable, self._describe)
        return self._made[key]


def _fake(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _symbolic(nodes: Sequence[fx.Node]) -> list[Any]:
    values = leaves_of([_fake(each) for node in nodes for each in (node, *node.all_input_nodes)])
    return [each for each in values if isinstance(each, (torch.Tensor, torch.SymInt, *_NUMBERS))]


def _with_floats_fixed(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Dynamo may leave a float such as eps free. It is compiled in, and guarded."""

    def fixed(node: fx.Node) -> Any:
        return guard_scalar(_fake(node)) if isinstance(_fake(node), _NUMBERS) else node

    others = [node for node in nodes if not isinstance(_fake(node), _NUMBERS)]
    for node in others:
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), fixed)
    return others


def _results(returned: Sequence[fx.Node], nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """The tensors that it returns, in their order, and then any others that the model takes from it."""
    own = set(nodes)
    tensors = (node for node in nodes if torch.is_tensor(_fake(node)))
    used = (node for node in tensors if any(user not in own and user > nodes[-1] for user in node.users))
    if not (results := list(dict.fromkeys([*returned, *used]))):
        raise UnfitError("makes no tensor")
    return results
