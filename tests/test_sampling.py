import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import boxes, make_queries, plain_iou

from cite.training.data import EpochPlans, Share
from cite.training.sampling import sample_labels, sample_pairs
from cite.training.settings import Sampling

photos = st.lists(
    st.tuples(
        st.lists(boxes(8), min_size=1, max_size=25),
        st.lists(st.lists(boxes(8), min_size=1, max_size=2), min_size=1, max_size=3),
    ),
    min_size=1,
    max_size=3,
)


def queries_for(photos):
    photo_of = [number for number, (_, asked) in enumerate(photos) for _ in asked]
    targets = [target for _, asked in photos for target in asked]
    return make_queries([found for found, _ in photos], targets, photo_of), photo_of, targets


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@given(photos)
def test_labels_follow_the_papers_rule(photos):
    queries, photo_of, targets = queries_for(photos)
    for labels, photo, answers in zip(
        sample_labels(queries, Sampling(), seeded()), photo_of, targets, strict=True
    ):
        overlaps = [max(plain_iou(box, answer) for answer in answers) for box in photos[photo][0]]
        positives = {place for place, overlap in enumerate(overlaps) if overlap >= 0.6}
        allowed = {place for place, overlap in enumerate(overlaps) if overlap < 0.3}
        if len(allowed) < 2 * len(positives):
            allowed = {place for place, overlap in enumerate(overlaps) if overlap < 0.4}
        negatives = set((labels < 0).nonzero()[:, 0].tolist())
        assert set((labels > 0).nonzero()[:, 0].tolist()) == positives
        assert negatives <= allowed and len(negatives) == min(len(allowed), 2 * len(positives))


@given(photos)
def test_pairs_hold_exactly_the_labelled_rows(photos):
    queries, photo_of, _ = queries_for(photos)
    labels, pairs = (
        sample_labels(queries, Sampling(), seeded()),
        sample_pairs(queries, Sampling(), seeded()),
    )
    wanted = [
        (
            query,
            queries.photos[photo_of[query]].features[region].tolist(),
            labels[query, region].item(),
        )
        for query, region in labels.nonzero().tolist()
    ]
    found = zip(
        pairs.pair_phrase.tolist(),
        pairs.regions[pairs.pair_region].tolist(),
        pairs.labels.tolist(),
        strict=True,
    )
    assert list(found) == wanted
    assert len(pairs.regions) == len(pairs.pair_region.unique())


def test_each_phrases_negatives_are_a_uniform_draw():
    cells = [(x, 0, x + 1, 1) for x in range(9)]
    queries = make_queries([cells], [[cells[0]], [cells[4]]], [0, 0])
    shares = (
        torch.stack([sample_labels(queries, Sampling(), seeded(s)) < 0 for s in range(1500)])
        .float()
        .mean(0)
    )
    wanted = torch.full((2, 9), 0.25)
    wanted[0, 0] = wanted[1, 4] = 0
    torch.testing.assert_close(shares, wanted, atol=0.04, rtol=0)


def test_an_absent_phrase_has_only_negatives():
    queries = make_queries([[(x, 0, x + 1, 1) for x in range(9)]], [[]], [0])
    assert sorted(sample_labels(queries, Sampling(), seeded())[0].tolist()) == [-1] * 4 + [0] * 5


def test_each_epoch_has_every_photo_once_and_new_draws():
    plans = EpochPlans([Share(np.arange(23), 23, 0)], batches=5, seed=1)
    first = list(plans)
    assert first == list(plans)
    plans.set_epoch(1)
    assert sorted(photo for places, _ in plans for photo in places) == list(range(23))
    assert {seed for _, seed in plans}.isdisjoint(seed for _, seed in first)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 30)), min_size=1, max_size=3))
def test_an_epoch_takes_each_data_sets_share_as_evenly_as_it_can(sizes):
    shares = [Share(100 * n + np.arange(has), takes, 0) for n, (has, takes) in enumerate(sizes)]
    drawn = [photo for places, _ in EpochPlans(shares, 4, seed=0) for photo in places]
    for share in shares:
        counts = [drawn.count(place) for place in share.places]
        assert sum(counts) == share.photos and max(counts) - min(counts) <= 1
