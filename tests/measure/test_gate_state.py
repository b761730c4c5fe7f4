"""The gate on what a model carries from call to call."""

import pytest

from autotune.measure.results import RejectedError
from tests.helpers.harness import problem_text
from tests.measure.test_gate import gate

HOLDERS = {
    "buffer": "self.register_buffer('kept', torch.zeros(9))",
    "non-persistent": "self.register_buffer('kept', torch.zeros(9), persistent=False)",
    "attribute": "self.kept = torch.zeros(9)",
}
holders = pytest.mark.parametrize("layers", HOLDERS.values(), ids=HOLDERS)
RECURRENT = "self.h = (x if self.h is None else x + 0.5 * self.h).tanh()\nreturn self.h * 2"


def recurrent(self, x):
    self.h = (x if self.h is None else x + 0.5 * self.h).tanh()
    return self.h * 2


@holders
def test_state_that_is_assigned_anew_may_be_written_in_place(layers, device):
    def forward(self, x):
        self.kept = self.kept.to(x.device)
        return x - self.kept.lerp_(x.mean(0), 0.25)

    body = "self.kept = 0.75 * self.kept.to(x.device) + 0.25 * x.mean(0)\nreturn x - self.kept"
    assert not gate(problem_text(body, "torch.rand(4, 9)", layers), forward, device).notes


@holders
@pytest.mark.parametrize("update", ["self.kept = self.kept + x.sum(0)", "self.kept.add_(x.sum(0))"])
def test_a_forgotten_update_fails_though_no_output_shows_it(layers, update):
    with pytest.raises(RejectedError, match="afterwards kept is off"):
        gate(problem_text(f"{update}\nreturn -x", "torch.rand(4, 9)", layers), lambda self, x: -x, "cpu")


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda x: None, "its last is None, not a tuple"),
        (lambda x: (x, x), "last is off"),
        (lambda x: (x, -x[0]), r"last is torch.float32 \(9,\), not torch.float32 \(4, 9\)"),
    ],
)
def test_state_in_a_tuple_is_compared(state, message):
    def forward(self, x):
        self.last = state(x)
        return -x

    problem = problem_text("self.last = (x, -x)\nreturn -x", "torch.rand(4, 9)", "self.last = None")
    with pytest.raises(RejectedError, match=message):
        gate(problem, forward, "cpu")


def test_state_that_takes_the_batchs_size_is_set_back(device):
    passing = gate(problem_text(RECURRENT, "torch.rand(4, 9)", "self.h = None"), recurrent, device)
    assert not passing.notes and "other batch sizes" in passing.checks
    assert passing.model.h is None and passing.submission.h is None


def test_state_under_another_name_is_checked_by_the_outputs():
    def keeping(share):
        def forward(self, x):
            assert len(x) == 4
            self.mine = x + share * getattr(self, "mine", 0)
            return self.mine.clone()

        return forward

    problem = problem_text("self.h = x + 0.5 * getattr(self, 'h', 0)\nreturn self.h.clone()", "torch.rand(4, 9)")
    assert "repeated runs" in gate(problem, keeping(0.5), "cpu").checks
    with pytest.raises(RejectedError, match="the output is off"):
        gate(problem, keeping(0.0), "cpu")


@holders
def test_float64_starts_from_the_state_before_the_call(layers):
    def exact(self, x):
        old, self.kept = self.kept, self.kept + 1
        return x + old

    body = "old, self.kept = self.kept, self.kept + 1\nreturn (x + 1e6) - 1e6 + old @ torch.eye(9, dtype=x.dtype)"
    with pytest.raises(RejectedError, match=r"against float64 it is off by 0.0\d+, and this by \S+e-"):
        gate(problem_text(body, "torch.rand(4, 9) / 3", layers).replace("zeros", "ones"), exact, "cpu")


def test_a_weight_that_a_hook_derives_is_no_state():
    def forward(self, x):
        return x @ (self.fc.weight_orig * self.fc.weight_mask).T

    layers = "from torch.nn.utils import prune; self.fc = prune.identity(nn.Linear(9, 3, bias=False), 'weight')"
    assert "redrawn parameters" in gate(problem_text("self.fc(x)", "torch.rand(4, 9)", layers), forward, "cpu").checks
