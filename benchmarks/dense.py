"""The dense baseline: float32, every proposal, and the region branch repeated for each phrase."""

import torch

from cite.datasets import Sample
from cite.model.losses import logistic_loss
from cite.pipeline.batches import build_queries
from cite.training.sampling import sample_labels


def dense_logits(network, queries):
    """The logits of every (phrase, proposal) pair in order, and the concept logits."""
    photos = [queries.photos[photo] for photo in queries.photo_of.tolist()]
    counts = torch.tensor([len(photo.boxes) for photo in photos])
    inputs = [network.region_inputs(photo.features, photo.unit_boxes) for photo in photos]
    regions = network.region_branch(torch.cat(inputs))
    features = queries.phrases.vectors()[queries.phrase_of]
    weights, concept_logits = network.assigner(
        features, [queries.texts[row] for row in queries.phrase_of]
    )
    phrases = network.phrase_branch(features).repeat_interleave(counts, dim=0)
    return (
        network.score(regions, phrases, weights.repeat_interleave(counts, dim=0)),
        counts,
        concept_logits,
    )


def dense_step(network, optimiser, queries, sampling, generator):
    """One step that runs all pairs and masks the loss, as the authors' code does."""
    logits, counts, concept_logits = dense_logits(network, queries)
    labels = sample_labels(queries, sampling, generator)
    labels = labels[torch.arange(labels.shape[1]) < counts[:, None]]
    sparsity = network.assigner.penalty(concept_logits).mean()
    loss = logistic_loss(logits[labels != 0], labels[labels != 0]) + network.settings.l1 * sparsity
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def shuffled_batches(split, size, generator):
    """Batches of phrases drawn one by one from all photos."""
    phrases = [
        (place, phrase)
        for place, sample in enumerate(split.photos.samples)
        for phrase in sample.phrases
    ]
    for rows in torch.randperm(len(phrases), generator=generator).split(size):
        chosen = [phrases[row] for row in rows]
        yield build_queries(
            [split.regions(place) for place, _ in chosen],
            [Sample("", "", None, [phrase]) for _, phrase in chosen],
            split.phrases,
        )
