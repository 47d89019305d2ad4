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
    from cite.matching.matcher import Matcher
    from cite.matching.search import PhotoIndex

__all__ = ["CiteError", "EncodedPhoto", "Grounder", "Hit", "Matcher", "PhotoIndex", "load"]

_HOMES = {"Matcher": "cite.matching.matcher", "PhotoIndex": "cite.matching.search"}


def __getattr__(name: str) -> Any:
    # On first use, so that `cite --help` does not wait for torch.
    if name in __all__:
        return getattr(import_module(_HOMES.get(name, "cite.grounding.grounder")), name)
    raise AttributeError(f"module 'cite' has no attribute {name!r}")
