"""Labels as classes: their names, and each photo asked for all of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from random import Random

from cite.boxes import Box
from cite.datasets import Dataset, Phrase, Sample
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.phrase_store import PhraseStore
from cite.words import normalise

type Classes = Mapping[str, Sequence[str]]  # by origin


def class_names(dataset: Dataset, samples: Iterable[Sample]) -> dict[str, list[str]]:
    """By origin, the phrases that have a box, in the order and spelling of the data set's list."""
    seen: dict[str, dict[str, str]] = defaultdict(dict)
    for sample in samples:
        for phrase in sample.phrases:
            if phrase.boxes:
                seen[sample.origin].setdefault(normalise(phrase.text), phrase.text)
    names = {}
    for origin, texts in seen.items():
        declared = map(_spaced, dataset.members()[origin].dataset.class_names())
        places = {name: place for place, name in enumerate(declared)}
        names[origin] = sorted(
            texts.values(), key=lambda text: (places.get(_spaced(text), len(places)), text)
        )
    return names


def _spaced(name: str) -> str:
    return normalise(name.replace("_", " "))


def asking_classes(split: FeatureSplit, names: Classes) -> FeatureSplit:
    """Each photo is asked for the classes that its labels speak of, and for nothing else."""
    source = split.phrases.source
    classes = {origin: list(map(source.canonical, own)) for origin, own in names.items()}
    store = PhraseStore(source, complete=True)
    store.remember(text for own in classes.values() for text in own)
    change = partial(_completed, classes, source.canonical)
    photos = replace(
        split.photos,
        samples=split.photos.samples.restating(change),
        unreadable=list(map(change, split.photos.unreadable)),
    )
    return FeatureSplit(photos, split.regions, store).with_phrases()


def at_even_odds(asked: FeatureSplit) -> FeatureSplit:
    """Of a split from `asking_classes`, each photo's own classes and as many absent ones."""
    completed = asked.photos.samples.restated
    assert completed

    def restate(sample: Sample) -> Sample:
        phrases = completed(sample).phrases
        own, absent = ([p for p in phrases if bool(p.boxes) == has] for has in (True, False))
        count = min(max(1, len(own)), len(absent))
        return sample._replace(phrases=own + Random(sample.id).sample(absent, count))

    photos = replace(asked.photos, samples=asked.photos.samples.restating(restate))
    return replace(asked, photos=photos)


def _completed(classes: Classes, canonical: Callable[[str], str], sample: Sample) -> Sample:
    """Where the labels list every object, a class with no box is absent."""
    ignored = [(canonical(text), box) for text, box in sample.ignored]
    boxes: dict[str, list[Box]] = {}
    for phrase in sample.phrases:
        text = canonical(phrase.text)
        boxes.setdefault(text, []).extend(box for box in phrase.boxes if (text, box) not in ignored)
    phrases = [
        Phrase(text, boxes.get(text, []), merged=False)
        for text in dict.fromkeys(classes.get(sample.origin, ()))
        if sample.exhaustive or text in boxes
    ]
    return sample._replace(phrases=phrases, ignored=ignored)
