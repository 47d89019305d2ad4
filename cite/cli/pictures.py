"""What the commands that draw share."""

from pathlib import Path

from PIL import Image

from cite.drawing import PALETTE, Mark, draw_boxes
from cite.errors import CiteError
from cite.grounding.grounder import Hit
from cite.images import read_photo

LARGEST_PICTURE = 2048


def check_out(out: Path | None, image: Path) -> None:
    if out and (
        out.resolve().is_relative_to(image.resolve())
        or (out.exists() and image.exists() and out.samefile(image))
    ):
        raise CiteError(f"--out {out} would write over or among the photos. Choose another place.")


def drawn(path: Path, marks: list[Mark]) -> Image.Image:
    photo = read_photo(path)
    return draw_boxes(photo, marks, min(max(photo.size), LARGEST_PICTURE))


def hit_marks(hits: list[Hit]) -> list[Mark]:
    phrases = list(dict.fromkeys(hit.phrase for hit in hits))
    return [
        Mark(
            hit.box,
            f"{hit.phrase} {hit.score:.2f}" + " (absent?)" * (not hit.present),
            PALETTE[phrases.index(hit.phrase) % len(PALETTE)],
        )
        for hit in hits
    ]
