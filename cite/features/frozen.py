"""Run frozen layers as fast as the hardware can: by OpenVINO on a CPU, and by torch elsewhere."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

from cite.compiled import file_name, load_graph
from cite.errors import CiteError
from cite.runtime import EncoderPrecision, Runtime, has_bfloat16, one_pass_at_a_time
from cite.storage import digest, file_digest, replacing

type Frozen = Callable[..., Any]  # a tensor and perhaps its mask in; float32 tensors out

# OpenVINO's bindings fill static tables on first use. Two threads there deadlock on the GIL.
_FIRST_RUN = Lock()


def freeze(
    build: Callable[[], nn.Module],
    shape: Sequence[int],
    precision: EncoderPrecision,
    runtime: Runtime,
    identity: Mapping[str, Any],
    attends: bool = True,
) -> Frozen:
    """`identity` names the weights. `build` is not called if their graph has been kept."""
    if runtime.device.type != "cpu":
        return InTorch(build(), precision, runtime.device)
    return InOpenVino(_compiled(build, shape, precision, runtime, identity, attends))


class InTorch:
    def __init__(
        self, module: nn.Module, precision: EncoderPrecision, device: torch.device
    ) -> None:
        self.module = module.eval().requires_grad_(False).to(device)
        self.reduced = precision == "bfloat16"
        for layer in self.module.modules():
            if self.reduced and isinstance(layer, nn.Linear | nn.Conv2d):
                layer.bfloat16()  # once, and not by autocast in every call

    def __call__(self, *inputs: Tensor) -> Any:
        device = inputs[0].device
        with one_pass_at_a_time(device), torch.autocast(device.type, torch.bfloat16, self.reduced):
            outputs = self.module(*inputs)
        return outputs.float() if self.reduced else outputs


class InOpenVino:
    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.has_run = False

    def __call__(self, *inputs: Tensor) -> Any:
        if self.has_run:
            return self._infer(inputs)
        with _FIRST_RUN:
            outputs = self._infer(inputs)
        self.has_run = True
        return outputs

    def _infer(self, inputs: Sequence[Tensor]) -> Any:
        # A request of its own, so that threads can share the graph.
        request = self.graph.create_infer_request()
        results = request.infer([part.contiguous().numpy() for part in inputs], share_inputs=True)
        outputs = tuple(map(torch.from_numpy, results.to_tuple()))
        return outputs if len(outputs) > 1 else outputs[0]


def _compiled(
    build: Callable[[], nn.Module],
    shape: Sequence[int],
    precision: EncoderPrecision,
    runtime: Runtime,
    identity: Mapping[str, Any],
    attends: bool,
) -> Any:
    from cite.features.graphs import build_graph, openvino

    # Between 8-bit products, bfloat16 pays only for attention.
    reduced = precision == "bfloat16" or (precision == "int8" and attends)
    options = {
        "INFERENCE_PRECISION_HINT": "bf16" if reduced and has_bfloat16(runtime.device) else "f32",
        "INFERENCE_NUM_THREADS": runtime.threads or torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # other threads and processes share the cores
    }
    key = {
        "shape": list(shape),
        "precision": precision,
        "options": options,
        "openvino": openvino.__version__,
        "cpu": [
            torch.backends.cpu.get_cpu_capability(),
            digest(dict(torch.cpu.get_capabilities())),
        ],
        "code": digest([file_digest(file) for file in sorted(Path(__file__).parent.glob("*.py"))]),
    }
    folder = None
    with suppress(CiteError):  # grounding needs no cache that can be written
        folder = runtime.graph_folder and runtime.graph_folder({**identity, **key})
    if folder and (graph := load_graph(folder, options)) is not None:
        return graph
    lowered = build_graph(build(), shape, precision == "int8")
    graph = openvino.Core().compile_model(lowered, "CPU", options)
    if folder:
        packed = graph.export_model().getvalue()
        with suppress(CiteError), replacing(folder / file_name(packed)) as partial:
            partial.write_bytes(packed)
    return graph
