"""Run methods on a benchmark, all on the same rows, with paired intervals."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cite.bootstrap import interval, resampled_shares
from cite.errors import CiteError, PhotoError, catching, first_few
from cite.images import photo_size
from cite.matching.benchmarks import KINDS, Choice, Retrieval
from cite.matching.matcher import Matcher, Query, make_query
from cite.matching.methods import Method
from cite.matching.search import RERANKED, embed_photos, nearest

BASELINE = "global"
RANKS = (1, 5)


class PairScores:
    """Each method's score for each (photo, query). An unreadable photo's are NaN, and never win."""

    def __init__(
        self, matcher: Matcher, pairs: list[tuple[Path, Query]], methods: Mapping[str, Method]
    ) -> None:
        asked: dict[Path, list[Query]] = defaultdict(list)
        for photo, query in pairs:
            asked[photo].append(query)
        self.unreadable: list[str] = []
        self.undetected = self.entities = 0
        scores = {}
        outcomes = matcher.score(list(asked.items()), list(methods.values()))
        for outcome, photo in zip(outcomes, asked, strict=True):
            if isinstance(outcome, PhotoError):
                self.unreadable.append(str(photo))
                continue
            for query, matches in outcome.items():
                scores[photo, query] = [match.score for match in matches]
                entities = max((match.entities for match in matches), key=len)
                self.entities += len(entities)
                self.undetected += sum(entity.box is None for entity in entities)
        self.values = np.array([scores.get(pair, [np.nan] * len(methods)) for pair in pairs])

    def counts(self) -> dict[str, Any]:
        return {"entities": self.entities, "entities_not_found": self.undetected}


def covered(rows: list[Choice]) -> list[Choice]:
    """The rows whose photos are both at hand."""
    photos = {photo for row in rows for photo in (row.right, row.wrong)}
    usable = {photo for photo in photos if not isinstance(catching(photo_size)(photo), PhotoError)}
    return [row for row in rows if {row.right, row.wrong} <= usable]


def require_photos(photos: list[Path]) -> None:
    if missing := [photo for photo in dict.fromkeys(photos) if not photo.is_file()]:
        raise CiteError(
            f"{len(missing):,} photos are missing: {first_few(missing, 2)}. "
            "Add them, or name their folder with --images."
        )


def evaluate_choices(
    matcher: Matcher, rows: list[Choice], methods: Mapping[str, Method], given_triplets: bool
) -> dict[str, Any]:
    """A row is right if its right photo scores higher. A tie or an unreadable photo is wrong."""
    queries = [Query(row.caption, row.triplet if given_triplets else None) for row in rows]
    pairs = [
        (photo, query)
        for row, query in zip(rows, queries, strict=True)
        for photo in (row.right, row.wrong)
    ]
    photos = [photo for photo, _ in pairs]
    require_photos(photos)
    scores = PairScores(matcher, pairs, methods)
    hits = dict(zip(methods, (scores.values[::2] > scores.values[1::2]).T, strict=True))
    distinct, numbers = np.unique(list(map(str, photos)), return_inverse=True)
    figures = paired_figures(hits, numbers.reshape(-1, 2))
    masks = {kind: np.array([kind in row.kinds for row in rows]) for kind in KINDS}
    for name, of_method in hits.items():
        figures[name]["by_kind"] = {
            kind: {"rows": int(mask.sum()), "accuracy": float(of_method[mask].mean())}
            for kind, mask in masks.items()
            if mask.any()
        }
    sizes = {"rows": len(rows), "images": len(distinct), "unreadable_images": scores.unreadable}
    return sizes | scores.counts() | {"methods": figures}


def evaluate_retrieval(
    matcher: Matcher, benchmark: Retrieval, methods: Mapping[str, Method]
) -> dict[str, Any]:
    """Methods reorder the encoder's best ten. A true photo outside those stays a miss."""
    require_photos(benchmark.photos)
    queries = [make_query(caption) for caption, _ in benchmark.captions]
    embedded = dict(enumerate(embed_photos(matcher, benchmark.photos)))
    readable = {place: row for place, row in embedded.items() if not isinstance(row, PhotoError)}
    if not readable or not queries:
        raise CiteError("The benchmark has no readable photo, or no caption.")
    directions, places = torch.stack(list(readable.values())), np.array(list(readable))
    texts = matcher.embeddings.texts(query.caption for query in queries)
    shortlists = places[[nearest(directions, texts[q.caption], RERANKED)[1] for q in queries]]
    pairs = [
        (benchmark.photos[place], query)
        for query, shortlist in zip(queries, shortlists, strict=True)
        for place in shortlist
    ]
    scores = PairScores(matcher, pairs, methods)
    truth = np.array([place for _, place in benchmark.captions])
    is_true = shortlists == truth[:, None]
    values = np.nan_to_num(scores.values, nan=-np.inf).reshape(*shortlists.shape, -1)
    true_scores = np.where(is_true[..., None], values, -np.inf).max(1, keepdims=True)
    ranks = np.where(is_true.any(1, keepdims=True), (values >= true_scores).sum(1), np.inf)

    def figures(rank: int) -> dict[str, dict[str, Any]]:
        return paired_figures(dict(zip(methods, (ranks <= rank).T, strict=True)), truth[:, None])

    by_rank = {str(rank): figures(rank) for rank in RANKS}
    return {
        "rows": len(queries),
        "images": len(benchmark.photos),
        "unreadable_images": [str(benchmark.photos[at]) for at in embedded if at not in readable],
        **scores.counts(),
        "methods": {
            name: by_rank["1"][name]
            | {"recall_at": {rank: found[name]["accuracy"] for rank, found in by_rank.items()}}
            | {"recall_at_ci95": {rank: found[name]["ci95"] for rank, found in by_rank.items()}}
            for name in methods
        },
    }


def paired_figures(hits: Mapping[str, np.ndarray], photos: np.ndarray) -> dict[str, dict[str, Any]]:
    """Accuracy and the gain over the encoder alone, with 95% intervals from the same draws."""
    draws = resampled_shares(np.array(list(hits.values()), float), np.ones(len(photos)), photos)
    resampled = dict(zip(hits, draws, strict=True))
    return {
        name: {
            "accuracy": float(hits[name].mean()),
            "ci95": interval(shares),
            "gain": float(hits[name].mean() - hits[BASELINE].mean()),
            "gain_ci95": interval(shares - resampled[BASELINE]),
        }
        for name, shares in resampled.items()
    }
