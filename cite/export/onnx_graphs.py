"""A detector-recipe model as ONNX graphs, with a script that runs them."""

import inspect
import logging
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torchvision.ops  # noqa: F401  (the exporter knows NMS only if this comes first)
from torch import Tensor, nn

from cite import layouts, reading, selecting, wordings
from cite.errors import CiteError, import_extra, reason
from cite.export.folder import new_folder
from cite.features.dino import pooled
from cite.features.owl import Owl
from cite.grounding.saved import Model
from cite.model import decode
from cite.model.detection import distinct_boxes
from cite.model.reader import fitting_objects, with_roles
from cite.model.tokens import Tokens
from cite.phrases import Phrases
from cite.pipeline.batches import asking, build_queries
from cite.pipeline.phrase_store import PhraseStore
from cite.pipeline.word_store import averaged
from cite.reading import GAP, NAME, ROLE_COUNT, Token
from cite.regions import Regions, two_bytes
from cite.storage import write_json
from cite.words import INVISIBLE

RUNNER = Path(__file__).with_name("onnx_runner.py")
OWN_IMPORT = re.compile(r"^from cite\S* import (?:\([^)]*\)|.*)\n", re.MULTILINE)
ANSWER = ["box", "score", "presence", "logits"]


class PhotoGraph(nn.Module):
    """(side, side, 3) bytes -> boxes in [0, 1] of that square, and their features."""

    def __init__(self, detector: Owl) -> None:
        super().__init__()
        self.detector = detector
        self.layers: Any = nn.ModuleList(detector.stages[:2])  # type: ignore[arg-type]

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        boxes, features = self.detector.detect(pixels[None])
        return boxes[0], features[0]


class Answering(nn.Module):
    """One phrase's best box in [0, 1], score and presence; and each region's logit, to detect."""

    def __init__(self, model: Model, detector: Model) -> None:
        super().__init__()
        self.network: Any = model.network
        self.detector = detector.network
        self.votes = model.network.votes()
        self.calibration = model.config.calibration
        photo = Regions(torch.empty(0), torch.empty(0), (1, 1))
        self.query = build_queries([photo], [asking(["a"])], PhraseStore(model.source))

    def answer(self, phrases: Phrases, boxes: Tensor, features: Tensor) -> tuple[Tensor, ...]:
        photo = Regions(boxes, two_bytes(features), (1, 1))
        query = replace(self.query, photos=[photo], phrases=phrases)
        answers = decode(self.network(query), self.votes, self.calibration)
        logits = self.detector.instances(query).logits[0]
        return answers.boxes[0, 0], answers.scores[0], answers.presence, logits


class PhraseGraph(Answering):
    """For any phrase, by its tokens. It also gives their embedding."""

    def __init__(self, owl: Owl, model: Model) -> None:
        model = model.zero_shot if model.words else model  # a reader has a graph of its own
        super().__init__(model, model.zero_shot)
        self.owl = owl
        self.layers = owl.stages.text

    def forward(self, tokens: Tensor, boxes: Tensor, features: Tensor) -> tuple[Tensor, ...]:
        phrases = self.owl.embed_tokens(tokens[None]).map(two_bytes)
        return *self.answer(phrases, boxes, features), phrases.embeddings[0].float()


class NameGraph(Answering):
    """For a ranker that was trained on a few phrases, by the number of one."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, model)
        self.phrases = model.vocabulary.phrases.map(Tensor.clone)

    def forward(self, place: Tensor, boxes: Tensor, features: Tensor) -> tuple[Tensor, ...]:
        return self.answer(self.phrases[place], boxes, features)


class WordsGraph(Answering):
    """For a reader, as `PhraseGraph`. It takes the tokens of both spellings of each shown word.

    The last output is the regions' corrected boxes, which the logits are of.
    """

    def __init__(self, owl: Owl, model: Model) -> None:
        super().__init__(model, model)
        self.owl, self.layers = owl, owl.stages.text

    def forward(
        self,
        spellings: Tensor,  # (2 * shown, tokens)
        words: Tensor,  # each one's `Token.numbers`, and then the gaps'
        shown: Tensor,
        subject: Tensor,  # (1,) into the shown
        is_plain: Tensor,
        names_one: Tensor,
        boxes: Tensor,
        features: Tensor,
    ) -> tuple[Tensor, ...]:
        prompts = averaged(self.owl.embed_tokens(spellings).map(two_bytes))
        photo = Regions(boxes, two_bytes(features), (1, 1))
        query = replace(self.query, photos=[photo], prompts=prompts)
        roles, *others = words.unbind(1)
        each, first = torch.arange(shown.shape[0]), torch.zeros_like(shown)
        tokens = Tokens._make([roles, *others, torch.zeros_like(roles), shown, each, first, each])
        marks = (roles[:, None] == torch.arange(ROLE_COUNT)) & (roles[:, None] != GAP)
        assigned = with_roles(prompts.embeddings[subject], marks.any(0, keepdim=True))
        network, scene = self.network, self.network.look(query)
        answer = network.answer(scene, tokens, query.photo_of, network.assigner(assigned, [""])[0])
        outputs = network.outputs_of(query, scene, answer, query.photo_of, names_one[None])
        best = decode(outputs, self.votes, self.calibration)
        named = network.detect(scene, query.photo_of, subject)[1]
        logits = named.where(is_plain, fitting_objects(answer))[0]
        return best.boxes[0, 0], best.scores[0], best.presence, logits, scene.boxes[0]


class ClassGraph(nn.Module):
    """A photo's bytes (H, W, 3) and regions -> candidates in [0, 1], and each class's logits.

    `square` is the photo as the second encoder takes it.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network: Any = model.network
        self.layers, self.side = None, 0
        if settings := model.config.detail.encoder:
            encoder = model.source.second_encoder(settings)
            self.layers, self.side = encoder.layers(), encoder.side

    def forward(
        self, photo: Tensor, boxes: Tensor, features: Tensor, square: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        regions = Regions(boxes, two_bytes(features), (1, 1), photo.permute(2, 0, 1))
        if self.layers and square is not None:
            regions.descriptions = two_bytes(pooled(self.layers(square[None])[0, 1:], boxes))
        return tuple(self.network.find(regions))


class NmsGraph(nn.Module):
    def forward(self, boxes: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        return distinct_boxes(boxes, logits)


def export_onnx(model: Model, folder: Path) -> None:
    """`model` must be on the CPU."""
    import_extra("onnxscript", "Export to ONNX", "onnx")
    owl, tokenizer = model.source.portable()
    taught = []
    while model.config.classes:
        taught.append(model)
        model = model.base or model.zero_shot
    if any(m.network.assigner.reads_text for m in (*taught, model) if not m.config.detail.pixels):
        raise CiteError("assign=random and coarse look phrases up by their text; ONNX cannot.")
    pixels = torch.zeros(owl.side, owl.side, 3, dtype=torch.uint8)
    tokenizer.enable_padding(length=owl.tokens)
    tokens = torch.tensor(tokenizer.encode("a").ids)
    with new_folder(folder) as partial, torch.no_grad():
        partial.mkdir()
        photo = PhotoGraph(owl)
        _write(photo, {"pixels": pixels}, ["boxes", "features"], partial / "photo.onnx")
        regions = dict(zip(("boxes", "features"), photo(pixels), strict=True))
        inputs, outputs = {"tokens": tokens} | regions, [*ANSWER, "phrase_embedding"]
        _write(PhraseGraph(owl, model), inputs, outputs, partial / "phrase.onnx")
        inputs = {"boxes": regions["boxes"], "logits": regions["features"][:, 0].clone()}
        _write(NmsGraph(), inputs, ["kept", "is_group"], partial / "nms.onnx", boxes=1, logits=1)
        if model.words:
            _write_words(owl, model, regions, partial / "words.onnx")
        tokenizer.save(str(partial / "tokenizer.json"))
        description = {
            "side": owl.side,
            "pads": owl.pads,
            "padding": model.source.saved_settings().get("padding", 0),
            "replaced_characters": {code: chr(to) if to else "" for code, to in INVISIBLE.items()},
            "threshold": model.config.calibration.threshold,
            "detection": model.for_detection.detection.model_dump(),
            "detected": model.config.detected,
            "untrained": {"detection": model.zero_shot.detection.model_dump()},
            "reads_words": bool(model.words),
            "reader_detects": bool(model.words and model.config.detection),
            "scripts": model.config.scripts,
            "taught": [
                _write_classes(owl, own, regions, partial / f"classes_{number}.onnx")
                for number, own in enumerate(taught)
            ],
        }
        write_json(partial / "onnx.json", description)
        (partial / "ground.py").write_text(_runner_script(), "utf-8")


def _runner_script() -> str:
    """With our modules' text in place of their imports."""
    start, *_, end = OWN_IMPORT.split(RUNNER.read_text("utf-8"))
    helpers = map(inspect.getsource, (layouts, reading, wordings, selecting))
    return start + "\n\n".join(OWN_IMPORT.sub("", helper) for helper in helpers) + end


def _write_words(owl: Owl, model: Model, regions: dict[str, Tensor], path: Path) -> None:
    inputs = {
        "spellings": torch.ones(6, 5, dtype=torch.long),
        "words": torch.tensor([Token(NAME, "", 0).numbers] * 7),
        "shown": torch.arange(3),
        "subject": torch.tensor([0]),
        "is_plain": torch.tensor(True),
        "names_one": torch.tensor(True),
    }
    outputs = [*ANSWER, "candidates"]
    _write(WordsGraph(owl, model), inputs | regions, outputs, path, spellings=2, words=1, shown=1)


def _write_classes(
    owl: Owl, model: Model, regions: dict[str, Tensor], path: Path
) -> dict[str, Any]:
    """Gives what the script needs to know of that graph."""
    square = 0
    if side := model.config.detail.pixels:
        graph = ClassGraph(model)
        inputs = {"photo": torch.zeros(48, 64, 3, dtype=torch.uint8)} | regions
        if square := graph.side:
            inputs["square"] = torch.zeros(square, square, 3, dtype=torch.uint8)
        _write(graph, inputs, ["candidates", "logits"], path, photo=2)
    elif model.words:
        _write_words(owl, model, regions, path)
    else:
        _write(NameGraph(model), {"place": torch.tensor([0])} | regions, ANSWER, path)
    return {
        "classes": model.config.classes,
        "texts": model.vocabulary.texts,
        "embeddings": model.vocabulary.phrases.embeddings.tolist(),
        "reads_words": bool(model.words),
        "expressions": model.config.expressions,
        "pixels": side,
        "square": square,
        "threshold": model.config.calibration.threshold,
        "detection": model.detection.model_dump(),
    }


def _write(
    graph: nn.Module, inputs: dict[str, Any], outputs: list[str], path: Path, **varying: int
) -> None:
    """`varying` says how many of an input's first sizes are not fixed."""
    shapes = [
        dict.fromkeys(range(varying.get(name, 0)), torch.export.Dim.DYNAMIC) for name in inputs
    ]
    for library in ("torch.onnx", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                graph.eval(),
                tuple(inputs.values()),
                path,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=shapes if varying else None,
                verbose=False,
                optimize=False,  # which takes the small constants that guard divisions for zeros
            )
    except torch.onnx.OnnxExporterError as error:
        raise CiteError(
            f"ONNX cannot express this model: {reason(error.__cause__ or error)}"
        ) from error
