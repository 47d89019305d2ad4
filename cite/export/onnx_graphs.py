"""A detector-recipe model as two ONNX graphs, with a script that runs them."""

import logging
import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cite.errors import CiteError, import_extra, reason
from cite.export.folder import new_folder
from cite.features.owl import Owl
from cite.grounding.saved import Model
from cite.model import decode
from cite.pipeline.batches import asking, build_queries
from cite.pipeline.phrase_store import PhraseStore
from cite.regions import Regions, two_bytes
from cite.storage import write_json
from cite.words import INVISIBLE

RUNNER = Path(__file__).with_name("onnx_runner.py")


class PhotoGraph(nn.Module):
    """(side, side, 3) bytes -> boxes in [0, 1] of that square, and their features."""

    def __init__(self, detector: Owl) -> None:
        super().__init__()
        self.detector = detector
        self.layers: Any = nn.ModuleList(detector.stages[:2])  # type: ignore[arg-type]

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        boxes, features = self.detector.detect(pixels[None])
        return boxes[0], features[0]


class PhraseGraph(nn.Module):
    """One phrase's tokens and a photo's regions -> its best box in [0, 1], score and presence."""

    def __init__(self, detector: Owl, model: Model) -> None:
        super().__init__()
        self.detector = detector
        self.layers = detector.stages.text
        self.network = model.network
        self.votes = model.network.votes()
        self.calibration = model.config.calibration
        photo = Regions(torch.empty(0), torch.empty(0), (1, 1))
        self.query = build_queries([photo], [asking(["a"])], PhraseStore(model.source))

    def forward(self, tokens: Tensor, boxes: Tensor, features: Tensor) -> tuple[Tensor, ...]:
        photo = Regions(boxes, two_bytes(features), (1, 1))
        phrases = self.detector.embed_tokens(tokens[None]).map(two_bytes)
        outputs = self.network(replace(self.query, photos=[photo], phrases=phrases))
        answers = decode(outputs, self.votes, self.calibration)
        return answers.boxes[0, 0], answers.scores[0], answers.presence


def export_onnx(model: Model, folder: Path) -> None:
    """`model` must be on the CPU."""
    import_extra("onnxscript", "Export to ONNX", "onnx")
    detector, tokenizer = model.source.portable()
    if model.network.assigner.reads_text:
        raise CiteError("assign=random and coarse look phrases up by their text; ONNX cannot.")
    side, length = detector.side, detector.tokens
    pixels = torch.zeros(side, side, 3, dtype=torch.uint8)
    tokenizer.enable_padding(length=length)
    tokens = tokenizer.encode("a").ids
    with new_folder(folder) as partial, torch.no_grad():
        partial.mkdir()
        photo = PhotoGraph(detector)
        _write(photo, {"pixels": pixels}, ["boxes", "features"], partial / "photo.onnx")
        boxes, features = photo(pixels)
        inputs = {"tokens": torch.tensor(tokens), "boxes": boxes, "features": features}
        outputs = ["box", "score", "presence"]
        _write(PhraseGraph(detector, model), inputs, outputs, partial / "phrase.onnx")
        tokenizer.save(str(partial / "tokenizer.json"))
        description = {
            "side": side,
            "pads": detector.pads,
            "replaced_characters": {code: chr(to) if to else "" for code, to in INVISIBLE.items()},
            "threshold": model.config.calibration.threshold,
        }
        write_json(partial / "onnx.json", description)
        shutil.copyfile(RUNNER, partial / "ground.py")


def _write(graph: nn.Module, inputs: dict[str, Any], outputs: list[str], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                graph.eval(),
                tuple(inputs.values()),
                path,
                input_names=list(inputs),
                output_names=outputs,
                verbose=False,
                optimize=False,  # which takes the small constants that guard divisions for zeros
            )
    except torch.onnx.OnnxExporterError as error:
        raise CiteError(
            f"ONNX cannot express this model: {reason(error.__cause__ or error)}"
        ) from error
