"""Run the ONNX graphs in this file's folder.

    python ground.py PHOTO PHRASE...               each phrase's box
    python ground.py --detect PHOTO [PHRASE...]    every instance

It needs neither CITE nor torch: pip install onnxruntime tokenizers pillow
"""

from __future__ import annotations  # the exported script runs on older Pythons too

import json
import os
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from tokenizers import Tokenizer

from cite.layouts import Placed
from cite.reading import GAPS, names_in, noun_of, plain_name, read, spellings
from cite.selecting import LEFT_OUT, Selection, Selector, match_class
from cite.wordings import Wordings, as_caption, is_plural, names_one, separate_phrases, unreadable


class Answer(NamedTuple):
    """Of one phrase. Boxes are in [0, 1]."""

    box: np.ndarray
    score: float
    presence: float
    candidates: np.ndarray
    logits: np.ndarray
    settings: dict[str, Any]  # of the network that answered
    plural: bool = False
    has_groups: bool = True  # whether its network also rewards a box around several objects


class OnnxGrounder:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when it is imported
        from onnxruntime import InferenceSession, set_default_logger_severity

        set_default_logger_severity(3)  # errors; it warns of each constant that it cannot fold
        folder = Path(folder)
        self.settings = settings = json.loads((folder / "onnx.json").read_bytes())
        self.replaced = {int(code): to for code, to in settings["replaced_characters"].items()}
        self.photo_graph = InferenceSession(folder / "photo.onnx")
        self.phrase_graph = InferenceSession(folder / "phrase.onnx")
        self.nms_graph = InferenceSession(folder / "nms.onnx")
        self.words_graph = settings["reads_words"] and InferenceSession(folder / "words.onnx")
        self.detected = settings["detected"] and Wordings(settings["detected"])
        self.taught = [
            (
                own,
                Wordings(own["classes"], own["expressions"]),
                Selector(own["classes"]) if own["pixels"] else None,
                InferenceSession(folder / f"classes_{number}.onnx"),
            )
            for number, own in enumerate(settings["taught"])
        ]
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.encode_special_tokens = True  # a phrase's text is only ever text

    def ground(self, photo: Image.Image, phrases: Sequence[str]) -> list[dict[str, Any]]:
        """Each phrase's box, in pixels of the upright photo."""
        photo, phrases, hits = _upright(photo), _separated(phrases), []
        for phrase, answer in zip(phrases, self._answers(photo, phrases), strict=True):
            box = answer.box
            if answer.plural and len(boxes := answer.candidates[self._objects(answer)]):
                box = np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])
            found = {"phrase": phrase, "box": (box * (photo.size * 2)).tolist()}
            present = answer.presence >= answer.settings["threshold"]
            scores = {"score": answer.score, "presence": answer.presence, "present": present}
            hits.append(found | scores)
        return hits

    def detect(
        self, photo: Image.Image, phrases: Sequence[str] = (), threshold: float | None = None
    ) -> list[dict[str, Any]]:
        """A box for each object. Without phrases, of the model's own classes."""
        classes = (name for own, *_ in reversed(self.taught) for name in own["classes"])
        photo, phrases = _upright(photo), list(dict.fromkeys(_separated(phrases) or classes))
        if not phrases:
            raise ValueError("This model has no classes of its own. Say what to find.")
        hits = []
        for phrase, answer in zip(phrases, self._answers(photo, phrases, True), strict=True):
            boxes = (answer.candidates * (photo.size * 2)).tolist()
            scores = _probabilities(answer.logits, answer.settings).tolist()
            rows = self._objects(answer, threshold)
            hits += [{"phrase": phrase, "box": boxes[row], "score": scores[row]} for row in rows]
        return hits

    def _objects(self, answer: Answer, threshold: float | None = None) -> np.ndarray:
        """Into the candidates."""
        inputs = {"boxes": answer.candidates, "logits": answer.logits}
        kept, is_group = self.nms_graph.run(None, inputs)
        kept = kept[~is_group] if answer.has_groups else kept
        scores = _probabilities(answer.logits, answer.settings)
        fitted = answer.settings["detection"]
        if threshold is None:
            threshold = fitted["threshold"] if scores.max() >= fitted["first"] else np.inf
        return kept[scores[kept] >= threshold]

    def _selected(
        self, selection: Selection, found: list, settings: dict[str, Any], detecting: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """From an instance head's outputs, the chosen boxes and their logits."""
        boxes, by_class = found
        logits = by_class[:, selection.subjects].max(1)
        if selection.takes_all:
            return boxes, logits

        def objects_of(classes: Sequence[int]) -> tuple[np.ndarray, list[Placed]]:
            kept = self._objects(_of_class(boxes, by_class[:, classes].max(1), settings))
            return kept, [Placed(*box) for box in boxes[kept].tolist()]

        kept, objects = objects_of(selection.subjects)
        landmarks = objects_of(selection.landmarks)[1] if selection.landmarks else []
        rows = kept[selection.choose(objects, landmarks, detecting)].tolist()
        if not rows:
            return boxes[[logits.argmax()]], logits.max(keepdims=True) + LEFT_OUT
        return boxes[rows], logits[rows]

    def _regions(self, photo: Image.Image) -> dict[str, np.ndarray]:
        side, size = self.settings["side"], np.array(photo.size * 2, np.float32)
        covered = size / size.max() if self.settings["pads"] else np.ones(4, np.float32)
        square = Image.new("RGB", (side, side), (self.settings["padding"],) * 3)
        width, height = (max(1, round(side * float(share))) for share in covered[:2])
        square.paste(photo.resize((width, height), Image.Resampling.BICUBIC))
        boxes, features = self.photo_graph.run(None, {"pixels": np.asarray(square)})
        return {"boxes": (boxes / covered).clip(0, 1), "features": features}

    def _read(self, text: str, regions: dict[str, np.ndarray]) -> list:
        tokens = np.array(self.tokenizer.encode(text).ids, np.int64)
        return self.phrase_graph.run(None, {"tokens": tokens} | regions)

    def _read_words(
        self, graph: Any, text: str, regions: dict[str, np.ndarray], settings: dict[str, Any]
    ) -> Answer:
        tokens = read(text)
        shown = [place for place, token in enumerate(tokens) if token.text]
        prompts = [tokens[place].prompt for place in shown]
        spelled = self.tokenizer.encode_batch([one for p in prompts for one in spellings(p)])
        longest = max(sum(one.attention_mask) for one in spelled)
        inputs = {
            "spellings": [one.ids[:longest] for one in spelled],
            "words": [token.numbers for token in (*tokens, *GAPS)],
            "shown": shown,
            "subject": [prompts.index((names_in(text)[0], True))],
        }
        arrays = {name: np.array(values, np.int64) for name, values in inputs.items()}
        arrays["is_plain"] = np.array(bool(plain_name(text)))
        arrays["names_one"] = np.array(names_one(text))
        answer = _answer(graph.run(None, arrays | regions), regions, settings)
        return answer._replace(has_groups=is_plural(noun_of(text)))

    def _answers(
        self, photo: Image.Image, phrases: Sequence[str], detecting: bool = False
    ) -> Iterator[Answer]:
        """A trained class's wordings go to its network, and other phrases to the general one."""
        regions = self._regions(photo)
        found: dict[Any, list] = {}
        for phrase in phrases:
            folded = unicodedata.normalize("NFKC", phrase).translate(self.replaced).casefold()
            text = " ".join(folded.split())
            yield self._taught(text, photo, regions, found, detecting) or self._general(
                text, regions, detecting
            )

    def _general(self, text: str, regions: dict[str, np.ndarray], detecting: bool) -> Answer:
        if reason := unreadable(text, self.settings["scripts"]):
            raise ValueError(reason)
        if not detecting and not self.words_graph:
            return _answer(self._read(text, regions)[:-1], regions, self.settings)
        is_new = self.detected and self.detected.lacks(text)
        if not detecting or (self.settings["reader_detects"] and not is_new):
            return self._read_words(self.words_graph, text, regions, self.settings)
        return _answer(
            self._read(as_caption(text), regions)[:-1], regions, self.settings["untrained"]
        )

    def _taught(
        self,
        text: str,
        photo: Image.Image,
        regions: dict[str, np.ndarray],
        found: dict[Any, list],
        detecting: bool,
    ) -> Answer | None:
        """`found` keeps each instance head's boxes for the photo's other phrases."""
        embedding = self._read(text, regions)[-1] if self.taught else None
        for own, wordings, selector, graph in self.taught:
            cosines = (own["embeddings"] @ embedding).tolist()
            if not (match := match_class(wordings, selector, text, cosines)):
                continue
            if selector:
                if graph not in found:
                    found[graph] = graph.run(None, _copies(photo, own) | regions)
                selection = match.selection or Selection([match.place])
                chosen = self._selected(selection, found[graph], own, detecting or match.plural)
                return _of_class(*chosen, own)._replace(plural=match.plural)
            if own["reads_words"]:
                asked = text if match.described else own["texts"][match.place]
                return self._read_words(graph, asked, regions, own)
            outputs = graph.run(None, {"place": np.array([match.place])} | regions)
            return _answer(outputs, regions, own)
        return None


def _separated(phrases: Sequence[str]) -> list[str]:
    return [part for phrase in phrases for part in separate_phrases(phrase)]


def _answer(outputs: list, regions: dict[str, np.ndarray], settings: dict[str, Any]) -> Answer:
    box, score, presence, logits, candidates, *_ = *outputs, regions["boxes"]
    return Answer(box, score.item(), presence.item(), candidates, logits, settings)


def _of_class(boxes: np.ndarray, logits: np.ndarray, settings: dict[str, Any]) -> Answer:
    best = _probabilities(logits, settings).max().item()
    return Answer(boxes[logits.argmax()], best, best, boxes, logits, settings, has_groups=False)


def _probabilities(logits: np.ndarray, settings: dict[str, Any]) -> np.ndarray:
    fitted = settings["detection"]
    logits = logits - fitted["gap"] * (logits.max() - logits)
    return (1 + np.tanh((fitted["slope"] * logits + fitted["intercept"]) / 2)) / 2


def _upright(photo: Image.Image) -> Image.Image:
    if photo.mode.startswith(("I", "F")):
        raise ValueError("Convert the photo to 8 bits a channel first.")
    photo = ImageOps.exif_transpose(photo).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert("RGB")


def _copies(photo: Image.Image, settings: dict[str, Any]) -> dict[str, np.ndarray]:
    scale = min(1, settings["pixels"] / max(photo.size))
    width, height = (max(1, round(length * scale)) for length in photo.size)
    sizes = {"photo": (width, height), "square": (settings["square"], settings["square"])}
    return {
        name: np.asarray(photo.resize(size, Image.Resampling.BICUBIC))
        for name, size in sizes.items()
        if all(size)
    }


if __name__ == "__main__":
    detects = sys.argv[1:2] == ["--detect"]
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    path, *typed = sys.argv[1 + detects :]
    grounder = OnnxGrounder()
    answering = grounder.detect if detects else grounder.ground
    print(json.dumps(answering(Image.open(path), typed), indent=2))
