"""The paper's further systems, and the parts of the GPU path that a CPU can check."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import h5py
import numpy as np
import pytest
import timm
import torch
from reference import experiment, losses
from safetensors.torch import save_file
from test_training import evaluate_saved
from torch.nn import functional as F

import cite
from cite.datasets import DATASETS
from cite.features import PROPOSERS
from cite.features.pixels import Pixels
from cite.model import ASSIGNMENTS, NETWORKS, Sizes
from cite.runtime import Together
from cite.storage import read_tensors
from cite.training import data
from cite.training.preparation import prepare
from cite.training.sampling import sample_pairs

SYSTEMS = ["similarity_no_spatial", "wider", "deeper", "separate_coarse", "separate_kmeans"]


def prepared(*overrides):
    run = experiment(*overrides)
    model, splits, _ = prepare(run)
    queries = splits["train"].queries(range(6))
    return model.network, queries, sample_pairs(queries, run.sampling, torch.Generator())


@pytest.mark.parametrize("system", [*SYSTEMS, "soft_kmeans", "entropy", "hard"])
def test_each_system_learns_and_reloads(run, small, system, shapes_root):
    metrics, folder = run(*small, f"system={system}", "trainer.max_epochs=8", "optim.batch_size=16")
    assert metrics["accuracy"] > 2 * metrics["baselines"]["random_proposal"]
    assert cite.load(folder).ground(shapes_root / "flickr30k-images/test0.jpg", "a zebra")


@pytest.mark.parametrize("concepts", [2, 4, 12])
@pytest.mark.parametrize("layout", ["wider", "deeper"])
def test_parameter_matched_means_matched(layout, concepts):
    def count(layout, concepts):
        settings = NETWORKS.build({"name": "similarity", "K": concepts, "layout": layout})
        with torch.device("meta"):
            network = settings.build(Sizes(9, 9), ASSIGNMENTS.build({"name": "learned"}))
        return sum(w.numel() for n, w in network.named_parameters() if not n.startswith("assigner"))

    single = count("conditional", 1)
    wanted = count("conditional", concepts) - single
    assert count(layout, concepts) - single == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize("system", ["wider", "deeper", "separate_kmeans"])
def test_scoring_matches_the_plain_forward(small, system):
    network, queries, _ = prepared(*small, f"system={system}")
    logits = network.eval()(queries).logits
    for row, (photo, phrase) in enumerate(zip(queries.photo_of, queries.phrase_of, strict=True)):
        features, regions, own = (
            queries.phrases.vectors()[phrase, None],
            queries.photos[photo],
            network,
        )
        if system.startswith("separate"):
            own = network.networks[network.assigner(features, [""]).weights.argmax()]
        embedded = own.region_branch(own.region_inputs(regions.features, regions.unit_boxes))
        wanted = F.logsigmoid(own.score(embedded, own.phrase_branch(features), torch.ones(1, 1)))
        torch.testing.assert_close(logits[row, : len(wanted)], wanted)


def test_a_separate_network_learns_from_its_own_phrases_alone(small):
    network, _, pairs = prepared(*small, "system=separate_coarse")
    others = (
        network.assigner(pairs.phrases.vectors(), pairs.texts).weights[pairs.pair_phrase, 0] == 0
    )
    flipped = replace(pairs, labels=torch.where(others, -pairs.labels, pairs.labels))
    classifiers = [own.classifier.weight for own in network.networks]
    before, after = (
        torch.autograd.grad(losses(network, b)["logistic"], classifiers) for b in (pairs, flipped)
    )
    assert torch.equal(before[0], after[0]) and not torch.allclose(before[1], after[1])


def test_the_variants_of_the_weights():
    features = torch.randn(50, 6)
    hard = ASSIGNMENTS.build({"name": "learned", "hard": True}).build(3, 6, 8)
    weights, _ = hard(features, [])
    assert (weights > 0.999).sum() == 50 and torch.autograd.grad(
        weights[:, 0].sum(), hard.layers[1].bias
    )[0].any()
    weights, logits = hard.eval()(features, [])
    assert torch.equal(weights.nonzero()[:, 1], logits.argmax(1))
    entropy = ASSIGNMENTS.build({"name": "learned", "penalty": "entropy"}).build(3, 6, 8)
    wanted = torch.distributions.Categorical(logits=logits).entropy()
    torch.testing.assert_close(entropy.penalty(logits), wanted)
    soft = ASSIGNMENTS.build({"name": "kmeans", "soft": True}).build(3, 6, 8)
    soft.centres.normal_()
    order = torch.cdist(features, soft.centres).argsort(1)
    assert torch.equal(soft(features, []).weights.argsort(1, descending=True), order)


def test_fewer_proposals_reuse_the_features_of_more(
    run, repeatable, predictions, tmp_path, monkeypatch
):
    fewer = [*repeatable, "proposals.count=12"]
    _, alone = run(*fewer, f"cache_dir={tmp_path}")
    run(*repeatable)
    monkeypatch.setattr(PROPOSERS.classes["edge_boxes"], "propose", None)
    monkeypatch.setattr(Pixels, "encode", None)
    assert predictions(run(*fewer)[1]) == predictions(alone)


def test_fine_tuning_the_backbone(run, small, shapes_root, tmp_path, predictions):
    start = timm.create_model("test_resnet").state_dict()
    save_file(start, tmp_path / "start.safetensors")
    settings = [*small, "regions=timm", "regions.model=test_resnet", "regions.side=64"]
    settings += [f"regions.weights={tmp_path}/start.safetensors", "model.square_root=true"]
    _, frozen = run(*settings)
    metrics, folder = run(
        *settings, "system=fine_tuned", "optim.backbone_lr=1e-3", "optim.average=1"
    )
    tuned = read_tensors(folder / "model/regions_tuned.safetensors")
    assert not torch.equal(tuned["backbone.conv1.0.weight"], start["conv1.0.weight"])
    assert torch.equal(tuned["backbone.bn1.running_mean"], start["bn1.running_mean"])
    assert {path.name for path in folder.iterdir() if path.is_file()} == {
        "config.yaml",
        "examples.png",
        "metrics.json",
        "predictions.jsonl",
    }
    # What was validated with live features is what the saved model gives through the cache.
    val = evaluate_saved(folder, shapes_root, tmp_path / "val", "val")
    assert val["accuracy"] == pytest.approx(metrics["val_accuracy"])
    row = predictions(folder)[0]
    (hit,) = cite.load(folder).ground(shapes_root / "flickr30k-images/test0.jpg", row["phrase"])
    assert (*hit.box, hit.score) == pytest.approx((*row["box"], row["score"]), abs=1e-4)
    assert predictions(run(*settings)[1]) == predictions(frozen)


def test_hdf5_phrases_get_their_categories(shapes_root, tmp_path):
    _, sample = next(DATASETS.build({"name": "flickr30k", "root": shapes_root}).read())
    texts = ["+".join(phrase.text.lower().split()[1:]) for phrase in sample.phrases]
    with h5py.File(tmp_path / "train_imfeats.h5", "w") as file:
        pairs = [(sample.id, text, f"0_{n}") for n, text in enumerate([*texts, "stray"])]
        file["pairs"] = np.array(pairs, "S").T
        boxes = [*(phrase.targets[0] for phrase in sample.phrases), (0, 0, 1, 1)]
        for pair, box in zip(pairs, boxes, strict=True):
            file["_".join(pair)] = np.add(box, [1, 1, 0, 0])
    dataset = DATASETS.build({"name": "hdf5", "root": tmp_path, "entities": shapes_root})
    ((_, found),) = dataset.read()
    assert [p.categories for p in found.phrases] == [*(p.categories for p in sample.phrases), ()]
    assert list(dataset.take_notes().values()) == [1]


def test_resident_features_train_the_same_model(run, repeatable, predictions, monkeypatch):
    wanted, filled = predictions(run(*repeatable)[1]), []
    fill = data.ResidentFeatures.fill
    monkeypatch.setattr(data.ResidentFeatures, "fill", lambda *a: filled.append(1) or fill(*a))
    for room, used in ((10_000, False), (1 << 30, True)):
        monkeypatch.setattr(data, "room_on", lambda _, room=room: room)
        assert predictions(run(*repeatable)[1]) == wanted and bool(filled) == used


@pytest.mark.parametrize("system", ["similarity", "learned", "kmeans", "coarse", "hard"])
def test_a_step_never_reads_a_value_back(small, system):
    """Tensors on the meta device have no values, so whatever would wait for a GPU fails there."""
    network, _, pairs = prepared(*small, f"system={system}", "model.square_root=true")
    sum(losses(network.to("meta"), pairs.to(torch.device("meta"))).values()).backward()
    assert all(weight.grad is not None for weight in network.parameters())


def test_threads_share_batches_and_get_their_own_rows():
    sizes, ready = [], threading.Barrier(8)

    def slowly(batch):
        sizes.append(len(batch))
        time.sleep(0.1)
        return batch * 2, batch + 1

    def ask(number):
        ready.wait()
        return [int(part) for part in together(torch.tensor(number))]

    together = Together(slowly)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [[2 * n, n + 1] for n in range(8)]
    assert sum(sizes) == 8 > len(sizes)
