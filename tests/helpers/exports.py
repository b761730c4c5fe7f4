"""A model beside its submission and its module, which are either right or loud."""

import functools
import re
import warnings

import pytest
import torch

from autotune.codegen.module import module_text
from tests.helpers.harness import Export


def setting(path, value):
    owner, _, name = path.rpartition(".")
    return lambda model: setattr(functools.reduce(getattr, filter(None, owner.split(".")), model), name, value)


def under(context):
    def call(model, x):
        with context():
            return model(x)

    return call


class Both:
    """A problem's submission and module, beside its model."""

    def __init__(self, problem, device):
        self.export, self.module = Export(problem, device), {}
        exec(module_text(self.export.program), self.module)
        self.inputs = self.export.inputs

    def models(self, edit=lambda model: None):
        loaded, found = self.export.problem, []
        for kind in (loaded.namespace["Model"], self.export.model_class, self.module["ModelNew"]):
            found.append(model := loaded.construct(kind, 0))
            edit(model)
            model.to(loaded.device)
        return found


@pytest.fixture(autouse=True)
def strict():
    torch.compiler.reset()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", "ModelNew falls back")
        yield


def assert_loud(cause, model, submission, module, *inputs):
    with pytest.raises(ValueError, match=re.escape(cause)):
        submission(*inputs)
    with pytest.warns(UserWarning, match=re.escape(cause)):
        torch.testing.assert_close(module(*inputs), model(*inputs))


def assert_agree(model, *exports, inputs):
    wanted = model(*inputs)
    for export in exports:
        torch.testing.assert_close(export(*inputs), wanted, atol=1e-4, rtol=1e-4)
