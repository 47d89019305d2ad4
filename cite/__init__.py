"""Phrase grounding: given a photo and a phrase, find the box.

grounder = cite.load()
for hit in grounder.ground("photo.jpg", ["a man", "a red hat"]):
    print(hit.phrase, hit.box, hit.score)

run = cite.train("my_photos")
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cite.errors import CiteError

if TYPE_CHECKING:
    from cite.grounding.examples import Example
    from cite.grounding.grounder import EncodedPhoto, Grounder, load
    from cite.grounding.results import Hit, Hits
    from cite.matching.matcher import Matcher
    from cite.matching.search import PhotoIndex
    from cite.training.api import evaluate, train
    from cite.training.jobs import Run

__all__ = ["CiteError", "EncodedPhoto", "Example", "Grounder", "Hit", "Hits", "load"]
__all__ += ["Matcher", "PhotoIndex", "Run", "evaluate", "train"]

_HOMES = {
    "grounding.examples": ("Example",),
    "grounding.grounder": ("EncodedPhoto", "Grounder", "load"),
    "grounding.results": ("Hit", "Hits"),
    "matching.matcher": ("Matcher",),
    "matching.search": ("PhotoIndex",),
    "training.api": ("evaluate", "train"),
    "training.jobs": ("Run",),
}


def __getattr__(name: str) -> Any:
    # On first use, so that `cite --help` does not wait for torch.
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"cite.{module}"), name)
    raise AttributeError(f"module 'cite' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
