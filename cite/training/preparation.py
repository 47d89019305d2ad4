"""Before training: a run's photos, their features, and the model that it starts with."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from importlib.metadata import version
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from lightning import seed_everything

from cite.datasets.splitting import SPLITTING
from cite.errors import CiteError
from cite.features import Can, FeatureSource
from cite.grounding.saved import LATIN, Model, ModelConfig
from cite.model import ASSIGNMENTS, Architecture, Network, TrainingPhrases
from cite.model.instances import InstanceHead
from cite.model.reader import ReaderNetwork
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.cache import Cache
from cite.pipeline.classes import Classes, asking_classes, class_names
from cite.pipeline.index import Samples, open_index
from cite.pipeline.photos import Photos, leave_out_shared, leave_out_trained
from cite.pipeline.phrase_store import PhraseStore, fit_text, phrase_table, sample_corpus
from cite.pipeline.splits import join_features, open_photos, require_photos
from cite.pipeline.word_store import WordStore, texts_to_encode
from cite.reading import COLOURS
from cite.storage import read_tensors, tensors_digest
from cite.tiles import NO_DETAIL, Detail
from cite.training.classes import (
    are_few_phrases,
    choose_detail,
    distinct_names,
    read_resnet,
    second_encoder,
    start_network,
)
from cite.training.lessons import Lessons, lessons_for
from cite.training.settings import Experiment
from cite.wordings import scripts_of

CLUSTERED_PHRASES = 10_000
FAIR_SHARE = 0.02


class Prepared(NamedTuple):
    model: Model  # untrained
    splits: dict[str, FeatureSplit]
    lessons: Lessons | None


def prepare(experiment: Experiment) -> Prepared:
    """Quick checks come first."""
    dataset, source, cache = experiment.dataset, experiment.source, experiment.cache
    architecture, head, parent = experiment.architecture, experiment.head, experiment.parent
    opened = _open_photos(experiment)
    train = opened["train"]
    names: Classes = {}
    if head or (Can.SCORE_REGIONS in source.can and are_few_phrases(train.samples)):
        names = class_names(dataset, train.samples)
    classes = distinct_names(chain(*names.values()), source.canonical)
    detail, resnet = NO_DETAIL, None
    if head:
        architecture, detail = _head_for(head, classes, experiment, train)
        resnet = read_resnet(head.refiner)
    # A new head joins its parent, unless that is the same head on the same classes.
    continued = parent if parent and _is_built_as(parent, architecture, experiment) else None
    if parent:
        text_file, text_state = parent.text_file, parent.config.text_state
    else:
        text_file = fit_text(source, train.samples, cache)
        text_state = tensors_digest(read_tensors(text_file, verify=False)) if text_file else ""
    if not continued:
        concepts = experiment.assignment.count(architecture.K, _categories(train))
    add_truth = bool(experiment.sampling and experiment.sampling.add_truth)
    lessons, stored = lessons_for(experiment, train.samples), (cache, experiment.storage)
    splits = join_features(
        dataset, opened, source, text_state, *stored, add_truth, detail, with_phrases=not lessons
    )
    if lessons:
        _hold_words(splits, lessons, text_state, cache)
    sizes = splits["train"].feature_sizes()
    if head:
        splits |= {name: asking_classes(splits[name], names) for name in ("train", "val")}
        if not len(splits["val"]):
            raise CiteError(f"The val photos of {dataset.label} have none of train's classes.")

    seed_everything(experiment.seed, verbose=False)
    if parent:
        parent.check_sizes(sizes)
    if continued:
        config, network = continued.config.model_copy(deep=True), deepcopy(continued.network)
    else:
        config = ModelConfig(
            network=architecture.model_dump(mode="json") | {"K": concepts},
            assignment=experiment.assignment.model_dump(mode="json"),
            sizes=sizes,
            text_state=text_state,
        )
        network = config.build_network()
        network.assigner.fit(_training_phrases(splits["train"], network))
        if isinstance(network, ReaderNetwork):
            network.colour_keys.copy_(PhraseStore(source).encode(COLOURS).keys)
        if head:
            start_network(network, splits["train"], resnet)
    base = parent if parent and parent.is_trained else None
    if continued and continued.config.classes == classes:
        base = continued.base
    config.classes, config.detail, config.detection = classes, detail, None
    config.expressions = bool(
        classes and lessons and lessons.classes and lessons.settings.expressions
    )
    config.scripts = _scripts(train.samples, source, parent) if not classes else None
    config.storage, config.precision = experiment.storage, experiment.precision
    model = Model(config, network, source, text_file, experiment.device, base if classes else None)
    config.training = {
        "cite_version": version("cite-grounding"),
        "dataset": dataset.name,
        "splitting": dataset.model_dump(include=set(SPLITTING)),
        "seed": experiment.seed,
        "init_from": parent and {"weights": parent.weights_digest(), **parent.config.training},
        "departures": departures_of(model),
    }
    model.trained_on = np.union1d(train.marks, (parent or model).trained_on)
    return Prepared(model, splits, lessons)


def _hold_words(
    splits: dict[str, FeatureSplit], lessons: Lessons, text_state: str, cache: Cache
) -> None:
    """Val gets generated expressions only where it has none of its own to choose an epoch by."""
    train, val = splits["train"], splits["val"]
    if all(sample.exhaustive for sample in val.photos.samples):
        val.photos.samples = val.photos.samples.restating(lessons.with_expressions)
    source, asked = train.phrases.source, lessons.texts(train.photos.samples)
    own = (phrase.text for sample in val.photos.samples for phrase in sample.phrases)
    for split, phrases in ((train, asked), (val, own)):
        texts = texts_to_encode(map(source.canonical, dict.fromkeys(phrases)))
        split.phrases = WordStore(phrase_table(source, text_state, texts, cache))


def _scripts(train: Samples, source: FeatureSource, parent: Model | None) -> list[str] | None:
    """A detector reads English, and a head on it whatever fills a fair share of its phrases."""
    if Can.SCORE_REGIONS not in source.can or (parent and parent.general.config.scripts is None):
        return None
    phrases = sample_corpus(train, source).phrases
    counts = Counter(script for phrase in phrases for script in scripts_of(phrase))
    learned = {script for script, count in counts.items() if count >= FAIR_SHARE * len(phrases)}
    return sorted(learned | {*LATIN, *((parent and parent.general.config.scripts) or ())})


def _head_for(
    head: InstanceHead, classes: list[str], experiment: Experiment, train: Photos
) -> tuple[Architecture, Detail]:
    if not classes:
        raise CiteError(f"{experiment.dataset.label} has no box in train.")
    encoder, size = second_encoder(head, experiment.source, experiment.parent)
    filled = {"classes": list(map(experiment.source.canonical, classes)), "encoder_size": size}
    return head.model_copy(update=filled), choose_detail(head, experiment.dataset, train, encoder)


def _is_built_as(model: Model, architecture: Architecture, experiment: Experiment) -> bool:
    saved = model.config.architecture(), ASSIGNMENTS.build(model.config.assignment)
    wanted = architecture, experiment.assignment
    return [part.model_dump() for part in saved] == [part.model_dump() for part in wanted]


def _open_photos(experiment: Experiment) -> dict[str, Photos]:
    dataset, source = experiment.dataset, experiment.source
    index = open_index(dataset, experiment.cache)
    splits = ["train", "val", *(["test"] * ("test" in index.splits))]
    opened = open_photos(dataset, index, splits, backgrounds=experiment.head is not None)
    if dataset.has_photos:
        leave_out_shared(opened["train"], [opened[split] for split in opened if split != "train"])
        require_photos(dataset, opened)
        if experiment.parent:  # on a copy, only to hear now if none would be left to report on
            leave_out_trained(copy(opened[splits[-1]]), experiment.parent.trained_on)
        # Each finds or downloads its files now, and not after hours of work.
        for part in source.parts.values():
            part.identity()
        if experiment.baseline and Can.SCORE_REGIONS not in source.can:
            experiment.baseline.identity()
    return opened


def departures_of(model: Model) -> list[str]:
    return [*model.source.departures(), *model.config.architecture().departures()]


def _categories(photos: Photos) -> Iterator[Sequence[str]]:
    return (phrase.categories for sample in photos.samples for phrase in sample.phrases)


def _training_phrases(split: FeatureSplit, network: Network) -> TrainingPhrases:
    source = split.phrases.source

    def categorised() -> Iterator[tuple[str, Sequence[str]]]:
        for sample in split.photos.samples:
            for phrase in sample.phrases:
                yield source.canonical(phrase.text), phrase.categories

    def features() -> torch.Tensor:
        texts = sample_corpus(split.photos.samples, source).phrases[:CLUSTERED_PHRASES]
        return network.assigned_by(split.phrases.features(texts), texts)

    return TrainingPhrases(categorised, features)
