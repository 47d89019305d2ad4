"""Ground phrases in photos with a saved model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from torch import Tensor

from cite.boxes import HIT_IOU, Box
from cite.datasets import Phrase
from cite.errors import CiteError
from cite.features.hub import download
from cite.grounding.saved import WEIGHTS, Model, load_model
from cite.images import PhotoLike, read_photo
from cite.pipeline.batches import build_queries
from cite.pipeline.cache import pack_regions, unpack_regions
from cite.pipeline.phrase_store import LivePhrases
from cite.regions import Regions
from cite.runtime import choose_device
from cite.words import normalise

BUNDLED = Path(__file__).parent.parent / "bundled"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
MAX_CHARACTERS = 10_000  # of a phrase or a caption
PHRASES_AT_ONCE = 256  # also the most that one caption may have


@dataclass(frozen=True)
class Hit:
    phrase: str
    box: Box  # [x0, y0, x1, y1] in pixels of the upright photo
    score: float  # for a phrase's best box, the probability that the phrase is in the photo
    present: bool  # whether the score reaches the model's threshold


@dataclass(frozen=True)
class EncodedPhoto:
    """A photo after the costly step. Give it to `ground` as often as you like."""

    regions: Regions = field(repr=False)
    grounder: "Grounder" = field(repr=False)


class Grounder:
    def __init__(self, model: Model) -> None:
        if model.encoders is None:
            raise CiteError(
                "This model was trained on HDF5 features, so it has no encoders and cannot ground "
                "a photo. Evaluate it with dataset=hdf5, or train one from photos."
            )
        self.model = model
        self.encoders = model.encoders

    @property
    def threshold(self) -> float:
        """The score under which a phrase counts as absent."""
        return self.model.config.calibration.threshold

    def encode(self, photo: PhotoLike) -> EncodedPhoto:
        photo_id = Path(photo).stem if isinstance(photo, str | PathLike) else "<a photo's name>"
        regions = self.encoders.encode_photo(read_photo(photo), photo_id)
        # Rounded as in the cache that the model was trained and measured on.
        return EncodedPhoto(unpack_regions(pack_regions(regions, self.model.config.storage)), self)

    def ground(
        self,
        photo: PhotoLike | EncodedPhoto,
        phrases: str | Iterable[str],
        caption: str | None = None,
        top: int = 1,
    ) -> list[Hit]:
        """Each phrase's best box, in the order given; with `top`, up to so many distinct boxes.

        Phrases are answered independently, unless `caption` is the sentence that they come from.
        """
        texts = check_request(phrases, caption, top)
        encoded = photo if isinstance(photo, EncodedPhoto) else self.encode(photo)
        if encoded.grounder is not self:
            raise CiteError("This photo was encoded by another grounder. Encode it with this one.")
        hits = []
        for start in range(0, len(texts), PHRASES_AT_ONCE):
            asked = [
                Phrase(text, [], caption=caption or "")
                for text in texts[start : start + PHRASES_AT_ONCE]
            ]
            queries = build_queries([encoded.regions], [asked], LivePhrases(self.encoders))
            answers = self.model.answer(queries, with_captions=bool(caption))
            for phrase, boxes, logits in zip(asked, *answers, strict=True):
                kept = _best_distinct(boxes, logits, top)
                scores = self.model.config.calibration.scores(logits[kept]).tolist()
                hits += [
                    Hit(phrase.text, tuple(box), score, score >= self.threshold)
                    for box, score in zip(boxes[kept].tolist(), scores, strict=True)
                ]
        return hits


def _best_distinct(boxes: Tensor, logits: Tensor, count: int) -> Tensor:
    if count == 1:  # which spares the import
        return logits.argmax(0, keepdim=True)
    from torchvision.ops import nms

    return nms(boxes, logits, HIT_IOU)[:count]


def check_request(phrases: str | Iterable[str], caption: str | None, top: int) -> list[str]:
    texts = [phrases] if isinstance(phrases, str) else list(phrases)
    for number, text in enumerate(texts, start=1):
        check_text(text, f"Phrase {number}")
        if not normalise(text):
            raise CiteError(f"Phrase {number} is empty. Say what to look for, such as 'a red hat'.")
    if caption:
        check_text(caption, "The caption")
        if len(texts) > PHRASES_AT_ONCE:
            raise CiteError(f"A caption can have at most {PHRASES_AT_ONCE} phrases.")
    if not isinstance(top, int) or top < 1:
        raise CiteError(f"top must be a whole number of at least 1, not {top!r}.")
    return texts


def check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise CiteError(f"{name} must be text, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise CiteError(f"{name} has more than {MAX_CHARACTERS:,} characters.")
    if re.search("[\ud800-\udfff]", text):  # how Python holds bytes that it could not decode
        raise CiteError(f"{name} is not valid Unicode. Check the encoding that it was typed in.")


def find_model(source: str | PathLike[str] | None) -> Path:
    """The folder for a path, a hub id, or the bundled model (None or "bundled")."""
    if source is None:
        return BUNDLED
    path = Path(source).expanduser()
    if path.exists():
        return path
    if source == "bundled":
        return BUNDLED
    # "runs/typo" is a mistyped path, not somebody's repository, if there is a folder "runs".
    if isinstance(source, str) and HUB_ID.fullmatch(source) and not path.parent.exists():
        return download(source, None, ("*", WEIGHTS))
    raise CiteError(f"{path} does not exist. Give a run's model/ folder, or a hub id.")


def load(source: str | PathLike[str] | None = None, device: str = "auto") -> Grounder:
    """Load the bundled model, a model folder, or a model on the Hugging Face hub."""
    return Grounder(load_model(find_model(source), choose_device(device)))
