"""Faster linear layers for frozen encoders on x86 CPUs."""

import torch
from torch import Tensor, nn

# AVX2 adds two uint8 x int8 products in 16 bits; seven-bit weights cannot overflow that.
WEIGHT_LEVELS = 63
INPUT_LEVELS = 255
FEW_ROWS = 6  # a short phrase's tokens


class Int8Linear(nn.Module):
    """A frozen `nn.Linear` with a scale per output and a range per input row.

    Rows are quantised independently, so a result never depends on the rest of the batch.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.scales = weight.abs().amax(1).clamp_min(1e-12) / WEIGHT_LEVELS
        levels = (weight / self.scales[:, None]).round()
        self.packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        # What each row's offset and the bias add to the output: (2, outputs).
        self.constants = torch.stack([levels.sum(1) * self.scales, bias])

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        low = rows.amin(1, keepdim=True)
        step = (rows.amax(1, keepdim=True) - low).clamp_min(1e-9) / INPUT_LEVELS
        zero = (-low / step).round()
        levels = torch.addcdiv(zero + 0.5, rows, step).clamp_(0, INPUT_LEVELS).to(torch.uint8)
        outputs = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self.packed, self.scales, self.zero_points,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        offsets = torch.cat([-zero * step, torch.ones_like(zero)], dim=1)
        return outputs.mul_(step).addmm_(offsets, self.constants).view(*inputs.shape[:-1], -1)


class PackedLinear(nn.Module):
    """A frozen float32 `nn.Linear` in oneDNN's layout, which is quicker on a few rows."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, FEW_ROWS)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


def to_int8(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, Int8Linear(child.weight.detach(), child.bias.detach()))
        else:
            to_int8(child)
