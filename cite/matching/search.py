"""Rank a folder's photos against a caption, from an index that follows the folder."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from cite.errors import CiteError, PhotoError, catching
from cite.images import photo_files, require_photos_in
from cite.matching.matcher import Matcher, find_method, make_query
from cite.matching.methods import Method
from cite.matching.views import WHOLE
from cite.pipeline.cache import read_entry
from cite.pipeline.lazy_photo import LazyPhoto
from cite.runtime import map_on_cores, progress
from cite.storage import pack_json, unpack_json, write_tensors

log = logging.getLogger(__name__)

RERANKED = 10
MAX_PHOTOS = 2_000_000

Stamp = tuple[int, int, int]  # a file's size and its two times, which any change alters


@dataclass(frozen=True)
class Result:
    image: Path
    score: float
    reranked: bool  # if not, the score is the encoder's cosine


def embed_photos(matcher: Matcher, photos: Sequence[Path]) -> list[Tensor | PhotoError]:
    """Each photo's embeddings at length 1, or why it has none."""

    def embed(photo: Path) -> Tensor:
        return F.normalize(matcher.embeddings.views(LazyPhoto(photo), [WHOLE])[WHOLE])

    embedded = map_on_cores(catching(embed), photos)
    return list(progress(embedded, "Encoding photos", "photo", len(photos)))


def nearest(directions: Tensor, text: Tensor, count: int) -> tuple[list[float], list[int]]:
    """The cosines and places of the best of (photos, embeddings a photo, D) unit vectors."""
    cosines = (directions.flatten(0, 1) @ F.normalize(text, dim=0)).view(len(directions), -1)
    best = cosines.amax(1).topk(min(count, len(directions)))
    return best.values.tolist(), best.indices.tolist()


class PhotoIndex:
    """`unreadable` says why each photo that is left out could not be read."""

    def __init__(self, folder: str | PathLike[str], matcher: Matcher | None = None) -> None:
        self.folder = Path(folder).expanduser()
        self.matcher = matcher or Matcher()
        settings = self.matcher.embeddings.encoder.identity() | {"root": str(self.folder.resolve())}
        self.path = self.matcher.cache.group("search", settings) / "index.safetensors"
        self.stamps: dict[str, Stamp] = {}
        self.names: list[str] = []
        self.directions = torch.empty(0)
        self.unreadable: dict[Path, str] = {}
        if entry := read_entry(self.path):
            self.names, self.directions = unpack_json(entry["names"]), entry["directions"]
            self.stamps = dict(zip(self.names, map(tuple, entry["stamps"].tolist()), strict=True))
        del entry
        self.refresh()

    def refresh(self) -> None:
        """Take in added, changed and deleted photos. A moved photo is not encoded again."""
        stamps = scan(self.folder)
        if stamps == self.stamps:
            return
        rows = dict(zip(self.names, self.directions, strict=True))
        rows = {name: row for name, row in rows.items() if stamps.get(name) == self.stamps[name]}
        new = sorted(stamps.keys() - rows.keys())
        unreadable = {}
        embedded = embed_photos(self.matcher, [self.folder / name for name in new])
        for name, outcome in zip(new, embedded, strict=True):
            if isinstance(outcome, PhotoError):
                log.warning(f"Skipped: {outcome}")
                unreadable[self.folder / name] = str(outcome)
            else:
                rows[name] = outcome
        if not rows:
            raise CiteError(f"None of the {len(stamps):,} photos in {self.folder} can be read.")
        names = sorted(rows)
        changed = names != self.names or len(new) > len(unreadable)
        self.names, self.stamps, self.unreadable = names, stamps, unreadable
        if changed:
            self.directions = torch.stack([rows[name] for name in names])
            del rows  # Windows replaces no file that is still mapped
            entry = {"names": pack_json(names), "stamps": torch.tensor([stamps[n] for n in names])}
            write_tensors(self.path, entry | {"directions": self.directions})

    def search(
        self,
        caption: str,
        top: int = RERANKED,
        rerank: int | None = None,
        method: str | Method = "default",
        triplets: Iterable[str | Sequence[str]] | None = None,
        refresh: bool = True,
    ) -> list[Result]:
        """The best photos first. The encoder's best ten, or `top`, or `rerank` are re-ranked."""
        query, scorer = make_query(caption, triplets), find_method(method)
        check_counts(top, rerank)
        rerank = max(top, RERANKED) if rerank is None else rerank
        if refresh:
            self.refresh()
        text = self.matcher.embeddings.texts([caption])[caption]
        cosines, places = nearest(self.directions, text, max(top, rerank))
        paths = [self.folder / self.names[place] for place in places]
        results = [Result(path, score, False) for path, score in zip(paths, cosines, strict=True)]
        if not (rerank and scorer.grounds):
            return results[:top]
        reranked = []
        scored = self.matcher.score([(path, [query]) for path in paths[:rerank]], [scorer])
        for outcome, path in zip(scored, paths, strict=False):
            if isinstance(outcome, PhotoError):  # it has changed since the index saw it
                log.warning(f"Skipped: {outcome}")
            else:
                reranked.append(Result(path, outcome[query][0].score, True))
        return [*sorted(reranked, key=lambda result: -result.score), *results[rerank:]][:top]


def scan(folder: Path) -> dict[str, Stamp]:
    require_photos_in(folder)
    root = os.fspath(folder)
    start, stamps = len(root.rstrip(os.sep)) + 1, {}
    for entry in photo_files(root):
        status = entry.stat()
        stamps[entry.path[start:]] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if len(stamps) > MAX_PHOTOS:
            raise CiteError(f"{root} holds more than {MAX_PHOTOS:,} photos. Search a part.")
    return stamps


def check_counts(top: int, rerank: int | None) -> None:
    if top < 1 or (rerank or 0) < 0:
        raise CiteError("top must be at least 1, and rerank at least 0.")
