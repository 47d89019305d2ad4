"""What the reader is asked of a photo in training: its labels, and phrases generated from them."""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random

import torch

from cite.boxes import Box, Size
from cite.datasets import Dataset, Phrase, Sample
from cite.images import photo_size
from cite.layouts import Placed, noticed, placed
from cite.model import Queries
from cite.model.reader import Reader
from cite.pipeline.batches import FeatureSplit, build_queries
from cite.pipeline.classes import Classes, class_names
from cite.pipeline.index import Samples
from cite.reading import mirrored, noun_of
from cite.regions import Regions
from cite.training.descriptions import bare, by_colour, longer_phrases
from cite.training.expressions import as_asked, by_position, generate
from cite.training.settings import Experiment
from cite.wordings import families
from cite.words import foreign_phrases

# A photo has a fixed number of lessons, so that all their words can be encoded beforehand.
LESSONS, FEWEST_LESSONS, MOST_LESSONS = 20_000, 8, 24  # of all photos; of each
LONGER_PHRASES = 4
GIBBERISH_SHARE, GIBBERISH_TEXTS = 0.04, 500
LIKELIEST_ABSENT = 6  # classes, by the detector's logits; it learns most from those


@dataclass
class Lessons:
    dataset: Dataset
    settings: Reader
    classes: Classes  # of the data sets that list every object
    count: int
    mistakes: dict[int, list[str]] = field(default_factory=dict)  # by a photo's place
    keys: dict[str, torch.Tensor] = field(default_factory=dict)  # of each data set's classes

    def texts(self, samples: Samples) -> Iterator[str]:
        """All that it will ever ask of them."""
        yield from (name for names in self.classes.values() for name in names)
        yield from map(_gibberish, range(GIBBERISH_TEXTS))
        for sample in samples:
            generated = (self.generated(sample, number) for number in range(self.count))
            for phrases in (sample.phrases, *generated):
                for phrase in phrases:
                    yield from {phrase.text: 0, mirrored(phrase.text): 0}

    def generated(self, sample: Sample, number: int) -> list[Phrase]:
        chance, most = Random(f"{sample.id} {number}"), self.settings.expressions
        classes, mentioned = _classes(sample), [p for p in sample.phrases if p.caption]
        if not most or not (classes or mentioned):
            return []
        size = sample.size or photo_size(self.dataset.photo_path(sample))
        crowded = {text for text, _ in sample.ignored}
        boxes = {p.text: p.boxes for p in classes if p.text not in crowded}
        for noun, names in families(self.classes.get(sample.origin, ())).items():
            if crowded.isdisjoint(names):
                boxes[noun] = [box for name in names for box in boxes.get(name, ())]
        made = generate({name: placed(own, size) for name, own in boxes.items()}, most, chance)
        found = [Phrase(text, [_pixels(box, size) for box in own]) for text, own in made]
        if mentioned:
            found += longer_phrases(mentioned, min(most, LONGER_PHRASES), chance)
            found += by_colour(mentioned, chance) + _placed_people(mentioned, size, chance)
        return found

    def with_expressions(self, sample: Sample) -> Sample:
        return sample._replace(phrases=[*sample.phrases, *self.generated(sample, 0)])

    def queries(self, split: FeatureSplit, places: Sequence[int], seed: int) -> Queries:
        chance, photos, asked = Random(seed), [], []
        for place, sample in zip(places, split.samples(places), strict=True):
            photo = split.regions(place)
            own = [_with_article(phrase, sample, chance) for phrase in sample.phrases]
            own += self.generated(sample, chance.randrange(self.count))
            own += self._absent(split, place, sample, photo, chance)
            sample = sample._replace(phrases=own)
            # "Left turn sign" would stay one in a mirror, since the features are not mirrored.
            names = self.classes.get(sample.origin, ())
            may_mirror = self.settings.mirror and all(name == mirrored(name) for name in names)
            if may_mirror and chance.random() < 0.5:
                photo, sample = _in_mirror(photo, sample)
            photos.append(photo)
            asked.append(sample)
        return build_queries(photos, asked, split.phrases)

    def _absent(
        self, split: FeatureSplit, place: int, sample: Sample, photo: Regions, chance: Random
    ) -> list[Phrase]:
        texts = [_gibberish(chance.randrange(GIBBERISH_TEXTS))] * (
            chance.random() < GIBBERISH_SHARE
        )
        if sample.exhaustive and sample.origin in self.classes:
            absent = self._mistakes(split, place, sample, photo)
            likely = absent[:LIKELIEST_ABSENT]
            names = chance.sample(likely, min(2, len(likely))) + chance.sample(absent, bool(absent))
            unlisted = [text for text, _ in sample.ignored if text in absent]
            classes = [Phrase(name, [], merged=False) for name in dict.fromkeys(names + unlisted)]
            return [Phrase(text, []) for text in texts] + [
                _with_article(phrase, sample, chance) for phrase in classes
            ]
        if chance.random() < len(sample.phrases) / 3:  # few labels say little of what is absent
            (donor,) = split.samples([chance.randrange(len(split))])
            offered = [p.text for p in donor.phrases if p.boxes and donor.origin == sample.origin]
            own = (f"{phrase.text} {phrase.caption}" for phrase in sample.phrases)
            foreign = foreign_phrases(offered, own, noun_of)
            texts += chance.sample(foreign, min(2, len(foreign)))
        return [Phrase(text, []) for text in texts]

    def _mistakes(
        self, split: FeatureSplit, place: int, sample: Sample, photo: Regions
    ) -> list[str]:
        """The absent classes, led by those that the detector believes in most."""
        if place not in self.mistakes:
            canonical = split.phrases.source.canonical
            present = {canonical(phrase.text) for phrase in sample.phrases if phrase.boxes}
            names = self.classes[sample.origin]
            if sample.origin not in self.keys:
                self.keys[sample.origin] = split.phrases.features(list(map(canonical, names))).keys
            logits = self.keys[sample.origin] @ photo.features.float().T
            order = logits.amax(1).argsort(descending=True).tolist()
            self.mistakes[place] = [names[n] for n in order if canonical(names[n]) not in present]
        return self.mistakes[place]


def lessons_for(experiment: Experiment, train: Samples) -> Lessons | None:
    dataset, settings = experiment.dataset, experiment.architecture
    if not isinstance(settings, Reader):
        return None
    listing = (sample._replace(phrases=_classes(sample)) for sample in train)
    count = min(max(FEWEST_LESSONS, LESSONS // len(train)), MOST_LESSONS)
    return Lessons(dataset, settings, class_names(dataset, listing), count)


def _classes(sample: Sample) -> list[Phrase]:
    return [phrase for phrase in sample.phrases if sample.exhaustive and not phrase.merged]


def _with_article(phrase: Phrase, sample: Sample, chance: Random) -> Phrase:
    if phrase.merged or not sample.exhaustive or sample.ignored:
        return phrase
    return phrase._replace(text=chance.choice(["", "", "", "a ", "the "]) + phrase.text)


def _placed_people(phrases: Sequence[Phrase], size: Size, chance: Random) -> list[Phrase]:
    """Captions mention nearly everybody who stands out, so "the left woman" can be told."""
    people = [phrase for phrase in phrases if "people" in phrase.categories]
    everybody = placed([box for phrase in people for box in phrase.boxes], size)
    found = []
    for _ in range(3 if everybody[1:] else 0):
        made = by_position(noticed(everybody), chance)
        if made and made.text.count("{}") == 1:
            named = [p for p in people if placed(p.boxes, size) == list(made.boxes)]
            for phrase in chance.sample(named, min(1, len(named))):
                text = as_asked(made.text.replace("{}", bare(phrase.text)), chance)
                found.append(Phrase(text, phrase.boxes))
    return found


def _pixels(box: Placed, size: Size) -> Box:
    return box.left * size[0], box.top * size[1], box.right * size[0], box.bottom * size[1]


def _gibberish(number: int) -> str:
    chance = Random(number)
    lengths = [chance.randint(4, 9) for _ in range(chance.choice([1, 1, 2, 3]))]
    return " ".join("".join(chance.choices(string.ascii_lowercase, k=k)) for k in lengths)


def _in_mirror(photo: Regions, sample: Sample) -> tuple[Regions, Sample]:
    """Only the boxes move. That teaches the network to take positions from those."""
    width = photo.size[0]

    def flipped(box: Box) -> Box:
        return width - box[2], box[1], width - box[0], box[3]

    phrases = [
        Phrase(mirrored(text), list(map(flipped, boxes)), kinds, mirrored(caption), merged)
        for text, boxes, kinds, caption, merged in sample.phrases
    ]
    ignored = [(text, flipped(box)) for text, box in sample.ignored]
    boxes = torch.stack(flipped(photo.boxes.unbind(1)), dim=1)  # type: ignore[arg-type]
    return replace(photo, boxes=boxes), sample._replace(phrases=phrases, ignored=ignored)
