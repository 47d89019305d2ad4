"""Torch layers as an OpenVINO graph, in which attention and activations are fused."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cite.compiled import import_openvino
from cite.features.layers import (
    Attention,
    Branches,
    Offset,
    Patches,
    QuickGelu,
    Residual,
    TimesFirst,
    Unquantised,
    linear,
)

LEVELS = 127
SMALLEST_PEAK = 1e-6

type Node = Any


openvino = import_openvino()
op = openvino.opset15


def build_graph(module: nn.Module, shape: Sequence[int], int8: bool) -> Any:
    """`shape` is the input's, with -1 where it varies. In 8 bits, its first number is 1."""
    takes_bytes = any(isinstance(layer, Patches) for layer in module.modules())
    inputs = op.parameter(list(shape), np.uint8 if takes_bytes else np.float32)
    is_masked = any(isinstance(layer, Attention) and layer.masked for layer in module.modules())
    masks = [op.parameter([1, 1, -1, -1], np.float32)] if is_masked else []
    outputs = Lowering(int8, *masks).lower(module, inputs)
    return openvino.Model(outputs if isinstance(outputs, list) else [outputs], [inputs, *masks])


@dataclass
class Lowering:
    int8: bool
    mask: Node = None

    def lower(self, module: nn.Module, inputs: Node) -> Node:
        match module:
            case nn.Sequential():
                inner = Lowering(self.int8 and not isinstance(module, Unquantised), self.mask)
                outputs = inputs
                for layer in module:
                    outputs = inner.lower(layer, outputs)
                return op.add(inputs, outputs) if isinstance(module, Residual) else outputs
            case Branches():
                return [self.lower(branch, inputs) for branch in module]
            case Attention():
                return self.attention(module, inputs)
            case nn.Linear():
                return self.linear(module, inputs)
            case nn.Conv2d():
                return self.convolution(module, inputs)
            case nn.LayerNorm():
                normal = op.mvn(inputs, _whole([-1]), True, module.eps, "inside_sqrt")
                gain, shift = (_real(part[None, None]) for part in (module.weight, module.bias))
                return op.add(op.multiply(normal, gain), shift)
            case nn.MaxPool2d():
                strides, kernel = [module.stride] * 2, [module.kernel_size] * 2
                return op.max_pool(inputs, strides, [1, 1], [0, 0], [0, 0], kernel).output(0)
            case Offset():
                return op.add(inputs, _real(module.values[None]))
            case Patches():
                grid = op.reshape(inputs, _whole(module.grid), False)
                rows = op.reshape(
                    op.transpose(grid, _whole([0, 1, 3, 2, 4])), _whole(module.rows), False
                )
                centred = op.subtract(op.convert(rows, "f32"), _real(module.MID_GREY))
                return op.pad(centred, _whole([0, 1, 0]), _whole([0, 0, 0]), "constant")
            case TimesFirst():
                first, rest = op.variadic_split(inputs, _whole([1]), _whole([1, -1])).outputs()
                return op.multiply(rest, first)
            case QuickGelu():
                return op.swish(inputs, _real(module.SLOPE))
            case nn.GELU():
                return op.gelu(inputs, "TANH" if module.approximate == "tanh" else "ERF")
            case nn.ReLU():
                return op.relu(inputs)
            case nn.Identity():
                return inputs
        raise TypeError(f"{type(module).__name__} has no OpenVINO form.")

    def attention(self, module: Attention, inputs: Node) -> Node:
        projections: Any = list(module.projections)
        weights, biases = zip(*((part.weight, part.bias) for part in projections), strict=True)
        projected = self.linear(linear(torch.cat(weights), torch.cat(biases)), inputs)
        size, order = projections[0].out_features, _whole([0, 2, 1, 3])
        by_head = _whole([0, 0, module.heads, size // module.heads])
        query, key, value = (
            op.transpose(op.reshape(part, by_head, True), order)
            for part in op.split(projected, 2, len(projections)).outputs()
        )
        seen = op.scaled_dot_product_attention(query, key, value, self.mask)
        return op.reshape(op.transpose(seen, order), _whole([0, 0, size]), True)

    def linear(self, layer: nn.Linear, inputs: Node) -> Node:
        """Each row has its own range, so it owes nothing to the others."""
        if self.int8:
            # OpenVINO keeps in float32 all that reaches the output by no matrix product.
            # After this product by 1, that is only the residual stream.
            peaks = op.matmul(_peaks(inputs, [-1]), _real(torch.ones(1, 1)), False, True)
            rows = op.divide(inputs, peaks)
            # As a 1 x 1 convolution: without VNNI, the 8-bit matrix product is slower than float32.
            pixels = op.reshape(rows, _whole([1, 1, -1, layer.in_features]), False)
            levels = _quantised(op.transpose(pixels, _whole([0, 3, 1, 2])))
            maps = _convolved(levels, _weights(layer.weight[..., None, None]))
            shape = _whole([1, -1, layer.out_features])
            rows = op.reshape(op.transpose(maps, _whole([0, 2, 3, 1])), shape, False)
            product = op.multiply(rows, peaks)
        else:
            product = op.matmul(inputs, _real(layer.weight), False, True)
        return product if layer.bias is None else op.add(product, _real(layer.bias[None, None]))

    def convolution(self, layer: Any, inputs: Node) -> Node:
        """Each photo has its own range."""
        if self.int8:
            peaks = _peaks(inputs, [1, 2, 3])
            levels = _quantised(op.multiply(inputs, op.divide(_real(1), peaks)))
            maps = op.multiply(_convolved(levels, _weights(layer.weight), layer.padding), peaks)
        else:
            maps = _convolved(inputs, _real(layer.weight), layer.padding)
        return op.add(maps, _real(layer.bias[None, :, None, None]))


def _real(values: Tensor | float) -> Node:
    array = values.detach().numpy() if isinstance(values, Tensor) else values
    return op.constant(np.asarray(array, np.float32, order="C"))


def _whole(values: list[int]) -> Node:
    return op.constant(np.array(values, np.int64))


def _peaks(inputs: Node, axes: list[int]) -> Node:
    highest, lowest = (find(inputs, _whole(axes), True) for find in (op.reduce_max, op.reduce_min))
    return op.maximum(op.maximum(highest, op.negative(lowest)), _real(SMALLEST_PEAK))


def _quantised(inputs: Node) -> Node:
    """Values in [-1, 1]. OpenVINO runs the product that takes them in 8 bits."""
    low, high = _real(-(LEVELS + 1) / LEVELS), _real(1)
    return op.fake_quantize(inputs, low, high, low, high, 2 * (LEVELS + 1))


def _weights(weight: Tensor) -> Node:
    """In 8 bits, with a scale for each output."""
    steps = weight.detach().abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12) / LEVELS
    levels = (weight.detach() / steps).round_().char().contiguous()
    return op.multiply(op.convert(op.constant(levels.numpy()), "f32"), _real(steps))


def _convolved(inputs: Node, weights: Node, padding: Sequence[int] = (0, 0)) -> Node:
    return op.convolution(inputs, weights, [1, 1], list(padding), list(padding), [1, 1])
