"""Embeddings of texts and of photos' views, each computed once and then read from the cache."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from torch import Tensor

from cite.images import fit_longer_side
from cite.matching.encoders import DualEncoder
from cite.matching.views import View, render
from cite.pipeline.cache import Cache, entry_path, read_entry
from cite.pipeline.lazy_photo import LazyPhoto
from cite.runtime import map_on_cores, progress
from cite.storage import digest, write_tensors
from cite.words import normalise

WORKING_SIDE = 1536  # larger photos are scaled down before their views are cut
AT_ONCE = {"cpu": (8, 2)}  # texts and views: on a CPU, few enough to stay in its cache
MANY_AT_ONCE = (256, 64)


class Embeddings:
    def __init__(self, encoder: DualEncoder, cache: Cache) -> None:
        self.encoder = encoder
        self.group = cache.group("embeddings", encoder.identity())
        self.texts_at_once, self.views_at_once = AT_ONCE.get(encoder.device.type, MANY_AT_ONCE)
        self.kept: dict[str, Tensor] = {}

    def held(self, texts: Iterable[str]) -> dict[str, Tensor]:
        """As `texts`, for the few that every match needs. They stay in memory."""
        self.kept |= self.texts(text for text in texts if text not in self.kept)
        return self.kept

    def texts(self, texts: Iterable[str]) -> dict[str, Tensor]:
        """Each (D,). Letter case and spacing do not matter."""
        forms = {text: normalise(text) for text in texts}
        paths = {form: entry_path(self.group, digest(form)) for form in forms.values()}

        def encode(batches: list[list[str]]) -> Iterable[Tensor]:
            self.encoder.prepare()  # here, with all the cores
            encoded = map_on_cores(self.encoder.texts, batches)
            return progress(encoded, "Encoding texts", "batch", len(batches))

        found = _through_cache(paths, encode, self.texts_at_once)
        return {text: found[form] for text, form in forms.items()}

    def views(self, photo: LazyPhoto, views: Iterable[View]) -> dict[View, Tensor]:
        """Each (embeddings a photo, D)."""
        key = photo.digest
        paths = {view: entry_path(self.group, digest(key, view)) if key else None for view in views}

        def encode(batches: list[list[View]]) -> Iterator[Tensor]:
            small, size = photo.read(), photo.read().size
            if max(size) > WORKING_SIDE:
                small = fit_longer_side(small, WORKING_SIDE)
            self.encoder.prepare()
            pad = self.encoder.crops_centre
            for batch in batches:
                yield self.encoder.photos([render(view, small, size, pad) for view in batch])

        return _through_cache(paths, encode, self.views_at_once)


def _through_cache[Key](
    paths: Mapping[Key, Path | None],
    encode: Callable[[list[list[Key]]], Iterable[Tensor]],
    at_once: int,
) -> dict[Key, Tensor]:
    # Copied, since a process may map only so many files.
    found = {
        key: entry["embedding"].clone()
        for key, path in paths.items()
        if path and (entry := read_entry(path))
    }
    if missing := [key for key in paths if key not in found]:
        batches = [missing[start : start + at_once] for start in range(0, len(missing), at_once)]
        for embedded, batch in zip(encode(batches), batches, strict=True):
            for key, embedding in zip(batch, embedded, strict=True):
                found[key] = embedding
                if path := paths[key]:
                    write_tensors(path, {"embedding": embedding})
    return found
