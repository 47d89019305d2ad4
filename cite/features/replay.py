"""Frozen layers as a CUDA graph. For one photo, launching the kernels takes longer than they do."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cite.features.frozen import Frozen

LONGEST = 16  # along an axis that varies: as many phrases, of as many tokens


class Replayed:
    """`shape` is the input's, with -1 for the leading axes that vary.

    A shorter input is padded along those, which must not change its outputs. A longer one runs
    plainly.
    """

    @torch.inference_mode(False)  # or its tensors could not be written outside that mode
    def __init__(self, layers: Frozen, shape: Sequence[int], device: torch.device) -> None:
        self.layers = layers
        self.varying = shape.count(-1)
        self.inputs = torch.zeros([LONGEST if n == -1 else n for n in shape], device=device)
        self.turn = threading.Lock()
        with torch.cuda.device(device):
            self.graph, self.read = torch.cuda.CUDAGraph(), torch.cuda.Event()
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                layers(self.inputs)  # libraries choose their kernels on the first call
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.outputs = layers(self.inputs)

    def __call__(self, inputs: Tensor) -> Any:
        lengths = inputs.shape[: self.varying]
        if any(length > LONGEST for length in lengths):
            return self.layers(inputs)
        own = tuple(map(slice, lengths))
        with self.turn, torch.cuda.device(self.inputs.device):
            self.read.wait()  # the last caller may be on another stream
            self.inputs[own] = inputs
            self.graph.replay()
            if isinstance(self.outputs, Tensor):
                outputs: Any = self.outputs[own].clone()
            else:
                outputs = tuple(part[own].clone() for part in self.outputs)
            self.read.record()
        return outputs
