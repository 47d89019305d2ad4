import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import boxes as any_box
from reference import losses, make_queries, plain_iou

from cite.errors import CiteError
from cite.model import (
    ASSIGNMENTS,
    NETWORKS,
    Calibration,
    Instances,
    Outputs,
    Pairs,
    Sizes,
    TrainingPhrases,
    decode,
    similarity,
)
from cite.model.losses import concept_overlap, ranking_loss
from cite.model.voting import vote
from cite.phrases import Phrases

PROPOSALS = [[(0, 0, 10, 10), (5, 5, 20, 24), (12, 0, 24, 9)], [(0, 0, 24, 24), (3, 3, 9, 9)]]
TARGETS = [[(0, 0, 10, 10)]] * 5


def build(assign="learned", **settings):
    settings = {"name": "similarity", "K": 3, "M": 2, "l1": 0.1} | settings
    network = NETWORKS.build(settings).build(Sizes(6, 5), ASSIGNMENTS.build({"name": assign}))
    for name, value in network.state_dict().items():
        if value.is_floating_point():
            value.copy_(
                torch.rand_like(value) + 0.5 if "running_var" in name else torch.randn_like(value)
            )
    return network


def plain_forward(network, regions, phrases, training=False):
    """Figure 1 in NumPy, on one row a pair, with K separate embedding layers."""
    w = {name: value.double().numpy() for name, value in network.state_dict().items()}

    def block(name, rows, outputs=slice(None)):
        out = rows @ w[f"{name}.linear.weight"][outputs].T
        mean, variance = (w[f"{name}.norm.running_{what}"][outputs] for what in ("mean", "var"))
        if training:
            mean, variance = out.mean(0), out.var(0)
        out = (out - mean) / np.sqrt(variance + 1e-5)
        return np.maximum(
            out * w[f"{name}.norm.weight"][outputs] + w[f"{name}.norm.bias"][outputs], 0
        )

    def linear(name, rows):
        return rows @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def branch(name, rows):
        out = linear(f"{name}.second", block(f"{name}.first", rows))
        return out / np.linalg.norm(out, axis=1, keepdims=True)

    joint = block("joint", branch("region_branch", regions) * branch("phrase_branch", phrases))
    logits = linear("assigner.layers.1", block("assigner.layers.0", phrases))
    weights = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    fused = sum(
        weights[:, [k]] * block("concepts.embed", joint, slice(2 * k, 2 * k + 2)) for k in range(3)
    )
    return linear("classifier", fused)[:, 0], logits


def with_spatial(features, unit_boxes):
    x0, y0, x1, y1 = unit_boxes.numpy().T
    return np.column_stack([features.double().numpy(), x0, y0, x1, y1, (x1 - x0) * (y1 - y0)])


@pytest.mark.parametrize(("reduced", "tile"), [(False, 1024), (False, 1), (True, 1024)])
def test_fast_scoring_matches_the_plain_network(monkeypatch, reduced, tile):
    monkeypatch.setitem(similarity.TILE, "cpu", tile)
    network = build().eval()
    queries = make_queries(PROPOSALS, TARGETS, [0, 0, 0, 1, 1], [1, 0, 1, 2, 1])
    with torch.autocast("cpu", torch.bfloat16, enabled=reduced):
        answers, logits = network(queries), network.score_all(queries)
    for query in range(5):
        photo = queries.photos[queries.photo_of[query]]
        count = len(photo.boxes)
        phrases = queries.phrases[queries.phrase_of[query].repeat(count)].vectors().double().numpy()
        wanted, _ = plain_forward(network, with_spatial(photo.features, photo.boxes / 24), phrases)
        np.testing.assert_allclose(logits[query, :count], wanted, atol=0.3 if reduced else 1e-4)
        assert answers.logits[query, count:].isneginf().all()
        assert torch.equal(answers.boxes[query, :count], photo.boxes)


def test_loss_is_the_mean_logistic_loss_plus_l1():
    network = build().train()
    # Each region and each phrase is in equally many pairs, so that the batch statistics agree.
    region, phrase = torch.arange(4).repeat(3), torch.arange(3).repeat_interleave(4)
    labels = torch.tensor([1.0, -1, -1] * 4)
    pairs = Pairs(
        torch.randn(4, 6),
        torch.rand(4, 4).sort().values,
        Phrases.of(torch.randn(3, 5)),
        ["a", "b", "c"],
        torch.arange(3),
        region,
        phrase,
        labels,
    )
    regions = with_spatial(pairs.regions, pairs.unit_boxes)[region]
    scores, logits = plain_forward(
        network, regions, pairs.phrases.vectors().double().numpy()[phrase], training=True
    )
    wanted = {
        "logistic": np.log1p(np.exp(-labels.numpy() * scores)).mean(),
        "sparsity": 0.1 * np.abs(logits).sum(1).mean(),
    }
    found = {name: term.item() for name, term in losses(network, pairs).items()}
    assert found == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("count", [0, 1])
def test_a_batch_of_one_pair_or_none_trains(count):
    index = torch.zeros(count, dtype=torch.long)
    pairs = Pairs(
        torch.randn(count, 6),
        torch.rand(count, 4),
        Phrases.of(torch.randn(1, 5)),
        ["a"],
        torch.tensor([0]),
        index,
        index,
        torch.ones(count),
    )
    network = build().train()
    sum(losses(network, pairs).values()).backward()
    assert all(value.isfinite().all() for value in network.state_dict().values())


def test_weight_penalties():
    network = build()
    names = {id(weight): name for name, weight in network.named_parameters()}
    decays = {
        names[id(w)]: group["weight_decay"]
        for group in network.parameter_groups()
        for w in group["params"]
    }
    assert decays.keys() == set(names.values())
    assert decays["joint.linear.weight"] == decays["assigner.layers.0.linear.weight"] == 5e-4
    assert decays["phrase_branch.second.weight"] == 1e-3
    assert (decays["classifier.weight"], decays["classifier.bias"]) == (5e-3, 0)


def test_k_of_one_has_no_weight_branch():
    assert not list(build(K=1).assigner.parameters())


def reloaded(name, concepts, phrases):
    fitted, fresh = (ASSIGNMENTS.build({"name": name}).build(concepts, 2, 4) for _ in range(2))
    fitted.fit(phrases)
    fresh.load_state_dict(fitted.state_dict())
    return fresh


def test_kmeans_sends_a_new_phrase_to_the_nearest_centre():
    features = torch.tensor([[0.0, 0], [0, 1], [9, 9], [9, 8]])
    assigner = reloaded("kmeans", 2, TrainingPhrases(list, lambda: features))
    weights = assigner(torch.tensor([[0.0, 0], [1, 1], [8, 8]]), [""] * 3).weights
    assert weights[0].tolist() == weights[1].tolist() == (1 - weights[2]).tolist()
    with pytest.raises(CiteError, match="K=5"):
        reloaded("kmeans", 5, TrainingPhrases(list, lambda: features))


def test_coarse_uses_the_training_dictionary_then_the_head_word():
    seen = [
        ("red hat", ["clothing"]),
        ("man", ["people"]),
        ("man", ["people"]),
        ("man", ["other"]),
        ("rider", ["people", "other"]),
    ]
    assigner = reloaded("coarse", 3, TrainingPhrases(lambda: seen, list))
    weights = assigner(
        torch.zeros(5, 2), ["man", "rider", "tall hat", "man running", "zebra"]
    ).weights
    assert weights.tolist() == [[0, 0, 1], [0, 1, 1], [1, 0, 0], [0, 0, 1], [0, 1, 0]]


def test_random_is_even_and_keeps_each_phrase_in_place():
    texts = [f"phrase {number}" for number in range(2000)]
    assigner = reloaded("random", 4, TrainingPhrases(list, list))
    weights = assigner(torch.zeros(2000, 2), texts).weights
    assert (weights.sum(1) == 1).all() and weights.mean(0).min() > 0.22
    assert torch.equal(assigner(torch.zeros(2000, 2), texts[::-1]).weights.flip(0), weights)


def test_ranking_loss():
    logits = torch.tensor([[0.2, 0.3, 0.5], [1, 1, 1]]).log()
    overlaps = torch.tensor([[1.0, 0.5, 0.4], [0.1, 0.2, 0.3]])  # the second has no hit
    assert ranking_loss(logits, overlaps, 0).item() == pytest.approx(-np.log(0.2 + 0.15), rel=1e-4)
    assert ranking_loss(logits, overlaps, 1).item() == pytest.approx(
        -(8 * np.log(0.2) + np.log(0.3)) / 9, rel=1e-4
    )


def test_concept_overlap_is_one_for_copies_and_zero_for_orthogonal_concepts():
    rows = torch.randn(50, 1, 1)
    assert concept_overlap(rows * torch.ones(3, 3)).item() == pytest.approx(1)
    assert concept_overlap(rows * torch.eye(3)).item() == pytest.approx(0)


def test_two_agreeing_boxes_outvote_a_likelier_lone_one():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [50, 50, 60, 60], [50, 50, 60, 61]]])
    moved, scores = vote(boxes, torch.tensor([[0.4, 0.31, 0.29]]).log())
    first, second, _ = scores[0].argsort(descending=True).tolist()
    assert moved[0, first].tolist() == pytest.approx([50, 50, 60, 60.5], abs=0.1)
    assert moved[0, second].tolist() == [0, 0, 10, 10]  # and not the winner's twin


def test_a_caption_affects_only_its_own_phrases():
    network = (
        NETWORKS.build({"name": "ranker", "M": 4, "voting": False})
        .build(Sizes(6, 5, 6), ASSIGNMENTS.build({"name": "learned"}))
        .eval()
    )
    torch.nn.init.normal_(network.joint.score.weight)
    queries = make_queries([PROPOSALS[0]], TARGETS[:4], [0] * 4, key_size=6)
    queries.captions = ["thing0 on thing1", "thing0 on thing1", "thing2 alone", "no such words"]
    _, alone, _, joint, *_ = network(queries)
    assert not torch.allclose(alone[0], joint[0]) and torch.equal(alone[3], joint[3])

    queries.phrases.embeddings[1] *= -1
    queries.targets = queries.parts = queries.targets + 5  # answers never depend on these
    changed = network(queries).caption_logits
    assert not torch.allclose(changed[0], joint[0])
    torch.testing.assert_close(changed[2:], joint[2:])


def test_square_root_and_spatial_gain():
    features = torch.tensor([[9.0, -16, 0, 0, 0, 0], [0] * 6])
    inputs = build(square_root=True, spatial_gain=2).region_inputs(
        features, torch.tensor([[0, 0, 0.5, 1]] * 2)
    )
    torch.testing.assert_close(
        inputs, torch.tensor([[0.6, -0.8, 0, 0, 0, 0, 0, 0, 1, 2, 1], [0] * 8 + [1, 2, 1]])
    )
    assert features[0, 0] == 9


@given(st.lists(any_box(8), min_size=1, max_size=9), st.integers(1, 5), st.booleans())
def test_decoding_matches_a_plain_loop(candidates, top, distinct):
    logits = torch.randn(3, len(candidates) + 1).log_softmax(1)
    logits[:, -1] = -torch.inf  # padding
    padded = torch.tensor([*candidates, (0, 0, 0, 0)]).float().expand(3, -1, 4)
    presence = torch.tensor([-2.0, 0.1, 3])
    calibration = Calibration(slope=2, intercept=-1, threshold=0.3)
    answers = decode(Outputs(padded, logits, presence), False, calibration, top, distinct)
    for query, row in enumerate(logits[:, :-1]):
        kept = []
        for place in row.argsort(descending=True).tolist():
            if not distinct or all(
                plain_iou(candidates[place], candidates[k]) <= 0.5 for k in kept
            ):
                kept.append(place)
        found, there = answers.found[query], torch.sigmoid(2 * presence[query] - 1)
        assert answers.boxes[query, found].tolist() == [list(candidates[k]) for k in kept[:top]]
        torch.testing.assert_close(answers.scores[query, found], there * row[kept[:top]].exp())
        assert (answers.presence[query], answers.present[query]) == (there, there >= 0.3)


def test_an_unsure_ranking_gives_a_bare_name_its_surest_object():
    group, one, other, small = [0, 0, 9, 9], [0, 0, 4, 4], [5, 5, 9, 9], [7, 0, 8, 1]
    sure, unsure, objects = [0.6, 0.3, 0.1], [0.4, 0.35, 0.25], [-1.0, -2, 1]
    outputs = Outputs(
        torch.tensor([group, one, other]).float().expand(3, -1, -1),
        torch.tensor([unsure, sure, unsure]).log(),
        torch.full((3,), torch.inf),
        objects=Instances(
            torch.tensor([one, group, small]).float().expand(3, -1, -1),
            torch.tensor([objects, objects, [-torch.inf] * 3]),  # the last says more than a name
        ),
    )
    assert decode(outputs).boxes[:, 0].tolist() == [group] * 3
    calibration = Calibration(unsure=0.5, support=(0.5, 2))
    answers = decode(outputs, False, calibration, 2, distinct=True)
    assert answers.boxes.tolist() == [[small, group], [group, one], [group, one]]
    assert answers.boxes[:, :1].equal(decode(outputs, False, calibration).boxes)
    best = (torch.tensor([0.4, 0.6, 0.4]).logit() + torch.tensor([2.5, -3.5, 0])).sigmoid()
    torch.testing.assert_close(
        answers.scores.T, torch.stack([best, best * torch.tensor([1, 0.5, 0.875])])
    )


def test_foreign_phrases_come_from_the_same_data_set_and_name_something_else():
    queries = make_queries([PROPOSALS[0]] * 3, TARGETS[:4], [0, 1, 2, 2])
    queries.texts, queries.origins = ["two dogs", "a cell", "a dog", "a hat"], ["a", "b", "a"]
    assert [part.tolist() for part in queries.foreign_pairs()] == [[0], [3]]
