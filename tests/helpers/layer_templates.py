"""Models whose layers a user's template replaces, and those templates."""

import shutil
from collections import namedtuple

import torch
from torch import nn

from docs.examples.add_rms_norm import AddRMSNorm
from tests.helpers.harness import ROOT

EXAMPLES = ROOT / "docs" / "examples"
SOURCE = (EXAMPLES / "add_rms_norm.cu").read_text().replace("BLOCK 256", "BLOCK 32")


class Net(nn.Module):
    """The layer at two widths, with two values of eps, and one of them called twice."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.narrow = AddRMSNorm(40), AddRMSNorm(40), AddRMSNorm(20, eps=0.5)
        for weight in self.parameters():
            nn.init.normal_(weight)

    def forward(self, x):
        y, total = self.first(x, x.flip(0))
        y, total = self.second(residual=total, x=y)
        y, _ = self.second(y, total)
        return self.narrow(y[:, :20], total[:, 20:])


def compiled(model, file, layer=AddRMSNorm, dynamic=None, **options):
    options = {"templates": {layer: file}, "study": file.with_name("study.db"), **options}
    return torch.compile(model, backend="autotune", dynamic=dynamic, options=options)


@torch.no_grad()
def agrees(fast, model, *inputs):
    torch.testing.assert_close(fast(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)


def trains_alike(fast, model, *inputs, tolerance=1e-4):
    found = []
    for call in (model, fast):
        given = [each.clone().requires_grad_() for each in inputs]
        loss = sum((each.float() * torch.arange(each.shape[-1]).cos()).sum() for each in call(*given))
        wanted = [*given, *(each for each in model.parameters() if each.requires_grad)]
        found.append([loss, *torch.autograd.grad(loss, wanted)])
    for ours, theirs in zip(found[1], found[0], strict=True):
        torch.testing.assert_close(ours, theirs, atol=tolerance * float(theirs.detach().abs().max()), rtol=tolerance)


Pair = namedtuple("Pair", "scaled peak")


class Scale(nn.Module):
    """Its arguments are nested, a closure reads them, and forward never reads `width`."""

    def __init__(self):
        super().__init__()
        self.parts, self.width = nn.ModuleList([nn.Linear(8, 8)]), 8

    def forward(self, pair, *, factor):
        def scaled():
            return torch.exp(pair[0] * factor) * self.parts[0].bias

        return Pair(scaled(), pair[1].argmax(-1))


SCALE = """/* autotune
constraints = ["pair[0].shape[0] < 6"]

[saved]
grown = "torch.exp(pair[0] * factor)"

[[launch]]
kernel = "scale"
grid = "pair[0].shape[0]"
block = "width"
arguments = ["pair[0]", "pair[1]", "parts[0].bias", "factor", "out[0]", "out[1]", "grown"]

[[backward.launch]]
kernel = "slope"
grid = "grown.shape[0]"
block = "width"
arguments = ["out[0].grad", "grown", "parts[0].bias", "factor", "pair[0].grad"]
*/
__global__ void scale(float* x, float* y, float* bias, float factor, float* out, int64_t* peak, float* grown) {
  const int row = blockIdx.x * blockDim.x, i = row + threadIdx.x;
  out[i] = expf(x[i] * factor) * bias[threadIdx.x];
  if (grown) grown[i] = expf(x[i] * factor);
  int best = 0;
  for (int at = 0; at < blockDim.x; ++at) best = y[row + at] > y[row + best] ? at : best;
  peak[blockIdx.x] = best;
}
__global__ void slope(float* tangent, float* grown, float* bias, float factor, float* gradient) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  gradient[i] = tangent[i] * grown[i] * bias[threadIdx.x] * factor;
}
"""


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = Scale()
        self.scale.parts[0].weight.requires_grad_(False)

    def forward(self, x):
        return tuple(self.scale((x, x.flip(1)), factor=0.5))


def written(folder):
    """The guide's template, with its header beside it."""
    shutil.copy(EXAMPLES / "block_sum.cuh", folder)
    (folder / "norm.cu").write_text(SOURCE)
    return folder / "norm.cu"
