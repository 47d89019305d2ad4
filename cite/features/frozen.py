"""Run frozen layers as fast as the hardware can: by OpenVINO on a CPU, and by torch elsewhere."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cite.errors import CiteError
from cite.runtime import EncoderPrecision, Runtime, has_bfloat16
from cite.storage import file_digest, read_tensors, write_tensors

GRAPH = "graph.safetensors"

type Frozen = Callable[[Tensor], Any]  # float32 in; one or several float32 tensors out


def freeze(
    build: Callable[[], nn.Module],
    shape: Sequence[int],
    precision: EncoderPrecision,
    runtime: Runtime,
    identity: Mapping[str, Any],
) -> Frozen:
    """`identity` names the weights. `build` is not called if their graph has been kept."""
    if runtime.device.type != "cpu":
        return InTorch(build(), precision, runtime.device)
    return InOpenVino(_compiled(build, shape, precision, runtime, identity))


class InTorch:
    def __init__(
        self, module: nn.Module, precision: EncoderPrecision, device: torch.device
    ) -> None:
        self.module = module.eval().requires_grad_(False).to(device)
        self.reduced = precision == "bfloat16"

    def __call__(self, inputs: Tensor) -> Any:
        if not self.reduced:
            return self.module(inputs)
        with torch.autocast(inputs.device.type, torch.bfloat16):
            return self.module(inputs).float()


class InOpenVino:
    def __init__(self, graph: Any) -> None:
        self.graph = graph

    def __call__(self, inputs: Tensor) -> Any:
        # A request of its own, so that threads can share the graph.
        request = self.graph.create_infer_request()
        results = request.infer([inputs.contiguous().numpy()], share_inputs=True)
        outputs = tuple(map(torch.from_numpy, results.to_tuple()))
        return outputs if len(outputs) > 1 else outputs[0]


def _compiled(
    build: Callable[[], nn.Module],
    shape: Sequence[int],
    precision: EncoderPrecision,
    runtime: Runtime,
    identity: Mapping[str, Any],
) -> Any:
    from cite.features.graphs import build_graph, openvino

    core = openvino.Core()
    # Between the 8-bit products too, where attention is the largest cost.
    reduced = precision != "float32" and has_bfloat16(runtime.device)
    options = {
        "INFERENCE_PRECISION_HINT": "bf16" if reduced else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # other threads and processes share the cores
    }
    path = None
    # Other precisions would store the weights again, to save little time.
    if runtime.graph_folder and precision == "int8":
        key = {
            "shape": list(shape),
            "openvino": openvino.__version__,
            "cpu": [torch.backends.cpu.get_cpu_capability(), dict(torch.cpu.get_capabilities())],
            "code": [file_digest(file) for file in sorted(Path(__file__).parent.glob("*.py"))],
        }
        with suppress(CiteError, RuntimeError):  # not kept yet, damaged, or a read-only cache
            path = runtime.graph_folder({**identity, **key}) / GRAPH
            return core.import_model(read_tensors(path)["graph"].numpy().tobytes(), "CPU", options)
    graph = core.compile_model(build_graph(build(), shape, precision == "int8"), "CPU", options)
    if path:
        with suppress(CiteError):
            packed = torch.frombuffer(graph.export_model().getbuffer(), dtype=torch.uint8)
            write_tensors(path, {"graph": packed})
    return graph
