"""The harness fails a test in which other code would do the work of the kernel that it means."""

import pytest

from tests.helpers.harness import Export, problem_of

CONV = "self.conv = nn.Conv2d(4, 4, 3)"


@pytest.mark.parametrize(
    ("forward", "meant", "message"),
    [
        ("x.msort()", {}, "no kernel"),
        ("x.exp().msort()", {"family": "pointwise"}, "library calls .*msort"),
        ("x.exp().msort().sum(1)", {"family": "reduce", "library": "msort"}, "families .*pointwise"),
        ("self.conv(x)", {"family": "window"}, "families .*'conv'"),
        ("self.conv(x)", {"family": "conv", "TEAM": 32}, "knobs .*TEAM"),
    ],
)
def test_another_plan_than_the_one_meant_is_refused(forward, meant, message):
    with pytest.raises(pytest.fail.Exception, match=message):
        Export(problem_of(forward, "torch.rand(2, 4, 8, 8)", CONV), "cpu", **meant)


def test_a_call_that_launches_nothing_is_refused():
    export = Export(problem_of("x.exp() if self.training else x.msort()", "torch.rand(3, 4)"), "cpu")
    export.model.eval()
    export.ours.eval()
    with pytest.raises(pytest.fail.Exception, match="did not launch pointwise_0"):
        export.agrees()
