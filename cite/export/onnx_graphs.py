"""A detector-recipe model as two ONNX graphs, with a script that runs them."""

import logging
import shutil
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cite.errors import CiteError, missing_extra, reason
from cite.export.folder import new_folder
from cite.features.detector import Detector
from cite.grounding.saved import Model
from cite.model import Queries
from cite.model.assignments import ByDictionary, ByHash
from cite.model.ranker import RankerNetwork
from cite.regions import Regions
from cite.storage import write_json
from cite.words import INVISIBLE

RUNNER = Path(__file__).with_name("onnx_runner.py")


class PhotoGraph(nn.Module):
    """(side, side, 3) bytes -> boxes in [0, 1] of that square, and their features."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        boxes, features = self.detector.detect(pixels[None])
        return boxes[0], features[0]


class PhraseGraph(nn.Module):
    """One phrase's tokens and a photo's regions -> its best box in [0, 1], and the score."""

    def __init__(self, detector: Detector, head: RankerNetwork, model: Model) -> None:
        super().__init__()
        self.detector = detector
        self.head = head
        self.votes = head.votes()
        self.calibration = model.config.calibration

    def forward(self, tokens: Tensor, boxes: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        # Rounded to two bytes, as the features that the head learned from were.
        phrases = self.detector.embed_tokens(tokens[None]).half()
        first, nothing = torch.zeros(1, dtype=torch.long), torch.zeros(1, 1, 4)
        photo = Regions(boxes, features.half(), (1, 1))
        queries = Queries([photo], phrases, [""], first, first, [""], [""], nothing, nothing)
        answers = self.head.decide(queries, (first, first, first), False, self.votes)
        best = answers.logits[0].argmax(0, keepdim=True)
        return answers.boxes[0, best][0], self.calibration.scores(answers.logits[0, best])


def export_onnx(model: Model, folder: Path) -> None:
    """`model` must be on the CPU."""
    try:
        import_module("onnxscript")
    except ImportError as error:
        raise missing_extra("Export to ONNX", "onnx") from error
    head, settings = model.network, model.encoders and model.encoders.proposer
    if not (isinstance(head, RankerNetwork) and isinstance(settings, Detector)):
        raise CiteError(
            "Only models of recipe=detector export to ONNX: Edge Boxes and Fisher vectors are "
            "not networks. Without --onnx, any model exports to a folder."
        )
    if isinstance(head.assigner, ByHash | ByDictionary) and head.assigner.concepts > 1:
        raise CiteError("assign=random and coarse look phrases up by their text; ONNX cannot.")
    detector = settings.plain_copy()
    side, length = detector.network.side, detector.network.tokens
    pixels = torch.zeros(side, side, 3, dtype=torch.uint8)
    tokens = detector.tokenizer("a", padding="max_length", max_length=length)["input_ids"]
    with new_folder(folder) as partial, torch.no_grad():
        partial.mkdir()
        photo = PhotoGraph(detector)
        _write(photo, {"pixels": pixels}, ["boxes", "features"], partial / "photo.onnx")
        boxes, features = photo(pixels)
        inputs = {"tokens": torch.tensor(tokens), "boxes": boxes, "features": features}
        _write(
            PhraseGraph(detector, head, model), inputs, ["box", "score"], partial / "phrase.onnx"
        )
        detector.tokenizer.backend_tokenizer.save(str(partial / "tokenizer.json"))
        description = {
            "side": side,
            "pads": detector.pads,
            "tokens": length,
            "padding_token": detector.tokenizer.pad_token_id,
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
