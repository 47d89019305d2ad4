"""Phrase grounding: given a photo and a phrase, find the box.

grounder = cite.load()
for hit in grounder.ground("photo.jpg", ["a man", "a red hat"]):
    print(hit.phrase, hit.box, hit.score)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cite.errors import CiteError

if TYPE_CHECKING:
    from cite.grounding.grounder import EncodedPhoto, Grounder, Hit, load

__all__ = ["CiteError", "EncodedPhoto", "Grounder", "Hit", "load"]


def __getattr__(name: str) -> Any:
    # On first use, so that `cite --help` does not wait for torch.
    if name in __all__:
        return getattr(import_module("cite.grounding.grounder"), name)
    raise AttributeError(f"module 'cite' has no attribute {name!r}")
