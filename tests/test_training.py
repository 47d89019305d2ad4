import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from reference import experiment

import cite
from cite.errors import CiteError
from cite.grounding.saved import load_model
from cite.runtime import Runtime
from cite.storage import read_tensors
from cite.training.module import GroundingModule

CPU = Runtime()


@pytest.fixture
def root(shapes_root, tmp_path):
    return shutil.copytree(shapes_root, tmp_path / "data")


def evaluate_saved(folder, root, out, split="test", name="flickr30k"):
    dataset = {"name": name, "root": root}
    return cite.evaluate(folder, dataset, split=split, run_dir=out, detector_baseline=False)


def test_training_beats_chance_and_writes_its_files(trained, predictions):
    metrics, folder = trained
    assert metrics["accuracy"] > 3 * metrics["baselines"]["random_proposal"]
    assert (metrics["split"], metrics["phrases"], metrics["train_phrases"]) == ("test", 40, 160)
    assert json.loads((folder / "metrics.json").read_text()) == metrics
    assert np.mean([row["iou"] >= 0.5 for row in predictions(folder)]) == metrics["accuracy"]
    logged = next(folder.glob("logs/*/metrics.csv")).read_text().partition("\n")[0].split(",")
    assert {"val/accuracy", "train/loss", "train/loss_logistic", "train/loss_sparsity"} < set(
        logged
    )


def test_the_saved_model_is_the_best_on_val(trained, shapes_root, tmp_path):
    metrics, folder = trained
    assert evaluate_saved(folder, shapes_root, tmp_path, "val")["accuracy"] == pytest.approx(
        metrics["val_accuracy"]
    )


def test_evaluating_on_train_uses_no_annotated_box(trained, shapes_root, tmp_path, predictions):
    evaluate_saved(trained[1], shapes_root, tmp_path, "train")
    assert max(row["iou"] for row in predictions(tmp_path)) < 0.999


@pytest.mark.parametrize("recipe", ["paper", "detector"])
@pytest.mark.parametrize("assign", ["learned", "kmeans", "coarse", "random"])
def test_each_assignment_trains_and_answers_a_new_phrase(
    run, small, on_detector, shapes_root, assign, recipe
):
    _, folder = run(*small, *(on_detector if recipe == "detector" else ()), f"assign={assign}")
    grounder = cite.load(folder)
    assert grounder.model.config.network["K"] == (2 if assign == "coarse" else 4)
    (hit,) = grounder.ground(shapes_root / "flickr30k-images/test0.jpg", "an unheard-of zebra")
    assert 0 <= hit.score <= 1


def test_a_seed_repeats_a_run(run, repeatable, predictions):
    first, second, other = (predictions(run(*repeatable, f"seed={seed}")[1]) for seed in (1, 1, 2))
    assert first == second != other


def test_adam_then_sgd_from_the_best_weights(run, small, monkeypatch):
    accuracies = [0.2, 0.5, 0.5003, 0.4, 0.6, 0.3, 0.3, 0.9]
    seen = []

    def scripted(self, queries, batch_index):
        self.log("val/accuracy", accuracies[self.current_epoch], batch_size=1)
        seen[-1]["after"] = self.network.classifier.weight.cpu().clone()

    def record(self):
        optimiser = self.trainer.optimizers[0]
        seen.append(
            {
                "optimiser": (type(optimiser).__name__, optimiser.param_groups[0]["lr"]),
                "before": self.network.classifier.weight.cpu().clone(),
            }
        )

    monkeypatch.setattr(GroundingModule, "validation_step", scripted)
    monkeypatch.setattr(GroundingModule, "on_train_epoch_start", record)
    metrics, folder = run(*small, "optim.patience=2", "optim.lr=0.01", "trainer.max_epochs=20")
    # The third epoch is the best so far, but gains too little to renew the patience.
    assert [epoch["optimiser"] for epoch in seen] == [("Adam", 0.01)] * 4 + [("SGD", 0.001)] * 3
    assert torch.equal(seen[4]["before"], seen[2]["after"])
    assert (metrics["epochs"], metrics["best_epoch"]) == (7, 5)
    assert torch.equal(
        read_tensors(folder / "model/weights.safetensors")["classifier.weight"], seen[4]["after"]
    )


@pytest.mark.parametrize("recipe", ["paper", "detector"])
def test_bfloat16_trains(run, small, on_detector, recipe):
    extra = on_detector if recipe == "detector" else ()
    metrics, _ = run(*small, *extra, "trainer.precision=bf16-mixed", "trainer.max_epochs=1")
    assert metrics["epochs"] == 1 and metrics["recall_at"]["10"] > 0


def test_tensorboard(run, small):
    assert list(run(*small, "logger=tensorboard")[1].glob("tensorboard/*/events*"))


def test_without_a_test_split_val_is_reported_as_val(run, small, root):
    (root / "test.txt").unlink()
    assert run(*small, f"dataset.root={root}")[0]["split"] == "val"


def test_a_missing_photo_stops_the_run_before_extraction(run, small, root, tmp_path):
    (root / "flickr30k-images/test3.jpg").unlink()
    with pytest.raises(
        CiteError, match=r"1 of the 10 test photos are missing.*test3\.jpg.*skip_missing"
    ):
        run(*small, f"dataset.root={root}", f"cache_dir={tmp_path / 'cache'}")
    assert not (tmp_path / "cache/regions").exists()
    metrics, _ = run(*small, f"dataset.root={root}", "dataset.skip_missing=true")
    assert (metrics["skipped_images"], metrics["skipped_phrases"], metrics["phrases"]) == (1, 4, 36)


def test_unreadable_photos_stop_the_run_or_count_as_misses(run, small, root, predictions):
    for photo, kept in {"test3": 1500, "train3": 0}.items():
        path = root / f"flickr30k-images/{photo}.jpg"
        path.write_bytes(path.read_bytes()[:kept])
        with pytest.raises(CiteError, match=rf"{photo}\.jpg cannot be read.*skip_unreadable"):
            run(*small, f"dataset.root={root}")
    metrics, folder = run(*small, f"dataset.root={root}", "dataset.skip_unreadable=true")
    assert (metrics["phrases"], metrics["train_phrases"], metrics["unreadable_images"]) == (
        40,
        156,
        ["test3"],
    )
    assert [row["iou"] for row in predictions(folder) if row["image"] == "test3"] == [0] * 4


def test_a_scaled_copy_of_a_photo_works_and_another_shape_does_not(trained, root, tmp_path):
    for path in root.glob("flickr30k-images/test*.jpg"):
        Image.open(path).resize((480, 480), Image.Resampling.LANCZOS).save(path, quality=95)
    assert evaluate_saved(trained[1], root, tmp_path / "scaled")["oracle_recall"] > 0.9
    Image.open(path).resize((480, 300)).save(path)
    with pytest.raises(
        CiteError, match="480 x 300, but its boxes were drawn on a photo of 160 x 160"
    ):
        evaluate_saved(trained[1], root, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.K=0", "model.K=0: Input should be greater"),
        ("model.K=2.5", "model.K=2.5: Input should be a valid integer"),
        ("model.M=big", "model.M=big"),
        ("model.M=100000", "model.M=100000: Input should be less"),
        ("dataset.root=nowhere", "nowhere does not exist. Set dataset.root"),
        ("recipe=detector regions=vgg16", "regions would have no effect"),
        ("recipe=detector text.seed=1", "text.seed would have no effect"),
        ("recipe=detector sampling.negatives=1", "samples no pairs"),
        ("recipe=detector system=wider", "model.layout"),
        ("recipe=detector model=zero_shot", "no network to train"),
        ("model=ranker", "needs a detector"),
        ("dataset=hdf5 regions=vgg16", "no effect"),
        ("dataset=hdf5 model.spatial=5", "already include"),
        ("features=stored", "hdf5 only"),
        ("proposals=files", "proposals"),
        ("trainer.devices=0", "trainer.devices"),
        ("model.layout=separate recipe=demo", "needs fixed groups"),
        ("model.layout=wider assign=kmeans recipe=demo", "leave assign out"),
        ("optim.backbone_lr=1e-5 recipe=demo", "needs a backbone"),
        ("+trainer.nonsense=1", "nonsense"),
        ("init_from=no/such/folder", "does not exist"),
    ],
)
def test_bad_settings_are_named(run, shapes_root, overrides, message):
    with pytest.raises(CiteError, match=message):
        run("dataset=flickr30k", f"dataset.root={shapes_root}", *overrides.split())


def test_the_faithful_recipe_asks_for_its_files_and_undoes_the_departures():
    with pytest.raises(CiteError, match=r"proposals\.edge_model, regions\.weights"):
        experiment("dataset=flickr30k", "recipe=faithful")
    files = ["proposals.edge_model=forest", "regions.weights=pascal"]
    run = experiment("dataset=flickr30k", "recipe=faithful", *files)
    assert (run.optimisation.lr, run.optimisation.average, run.architecture.dropout) == (5e-5, 0, 0)
    assert not run.architecture.departures()
    assert run.source.text.vectors == "word2vec-google-news-300"


def test_the_untrained_head_is_the_detector_and_a_candidate(run, small, on_detector, monkeypatch):
    def ever_worse(self, queries, batch_index):
        self.log("val/accuracy", 1 - self.global_step / 100, batch_size=1)

    monkeypatch.setattr(GroundingModule, "validation_step", ever_worse)
    metrics, _ = run(*small, *on_detector, "model=ranker")
    assert (metrics["epochs"], metrics["best_epoch"]) == (2, 0) and metrics["accuracy"] > 0
    assert (
        metrics["accuracy"] == metrics["accuracy_with_caption"] == metrics["baselines"]["detector"]
    )


def test_the_head_learns_what_the_detector_lacks(trained_reader):
    metrics, _ = trained_reader
    assert metrics["accuracy"] > metrics["baselines"]["detector"] + 0.1


@pytest.mark.parametrize(
    "own", [("model=ranker", "model.distinct=1"), ("model.expressions=0", "model.mirror=false")]
)
def test_each_extension_can_be_switched(run, small, on_detector, own):
    metrics, folder = run(
        *small,
        *on_detector,
        "model.regression=false",
        "model.joint=false",
        "model.unions=0",
        *own,
        "model.layers=0",
    )
    assert "accuracy_with_caption" not in metrics
    assert not [
        name
        for name in read_tensors(folder / "model/weights.safetensors")
        if name.startswith(("joint", "regressor", "attention"))
    ]


def test_owlv2_by_name(run, small, on_detector, tiny_detectors):
    metrics, _ = run(*small, *on_detector, f"detector.model={tiny_detectors['owlv2']}")
    assert metrics["phrases"] == 40 and "Owlv2" in metrics["departures"][0]


def test_the_detector_is_a_baseline_for_the_paper_recipe_too(
    run, small, on_detector, trained_reader
):
    metrics, _ = run(*small, "detector_baseline=true", *on_detector[1:3])
    assert metrics["baselines"]["detector"] == trained_reader[0]["baselines"]["detector"]


def test_fine_tuning_starts_from_the_saved_model_and_records_it(run, small, on_detector, trained):
    parent, folder = trained
    metrics, child = run(*small, f"init_from={folder / 'model'}", "trainer.max_epochs=1")
    assert metrics["val_accuracy"] >= parent["val_accuracy"]
    origin = load_model(child, CPU).config.training["init_from"]
    assert (
        origin["weights"] == load_model(folder, CPU).weights_digest()
        and origin["init_from"] is None
    )
    with pytest.raises(CiteError, match="no effect"):
        run(*small, f"init_from={folder}", "model.K=2")
    with pytest.raises(CiteError, match="recipe=paper"):
        run(*small, "recipe=detector", f"init_from={folder}")


def write_hdf5(root):
    """The right box's features are those of its phrase, with noise."""
    chance = np.random.default_rng(0)
    phrases, codes = ["red+hat", "man", "unk"], np.eye(3, 7)
    for split, count in {"train": 40, "val": 5, "test": 5}.items():
        with h5py.File(root / f"{split}_imfeats.h5", "w") as file:
            file["phrases"], file["phrase_features"] = np.array(phrases, "S"), codes
            pairs = []
            for photo in range(count):
                rows = 4 + photo % 3
                corners = np.array([[10 * n + 1, 1, 10 * n + 10, 10] for n in range(rows)])
                order = chance.permutation(rows)
                file[str(photo)] = np.column_stack(
                    [np.eye(rows, 9)[order] + chance.normal(0, 0.05, (rows, 9)), corners]
                )
                for code, phrase in enumerate(phrases):
                    pairs.append((str(photo), phrase, f"1_{code}"))
                    file["_".join(pairs[-1])] = np.concatenate(
                        [order == code, corners[order == code][0]]
                    )
            file["pairs"] = np.array(pairs, "S").T


def test_the_authors_hdf5_files(run, tmp_path, predictions, shapes_root):
    write_hdf5(tmp_path)
    settings = [
        "dataset=hdf5",
        f"dataset.root={tmp_path}",
        "model.M=8",
        "optim.lr=0.01",
        "optim.batch_size=15",
    ]
    metrics, folder = run(*settings)
    assert metrics["accuracy"] > 0.9 and metrics["phrases"] == 15
    first = predictions(folder)[0]
    assert (
        first["phrase"] == "red hat"
        and first["target"][1::2] == [0, 10]
        and first["box"] == first["target"]
    )
    with pytest.raises(CiteError, match="no encoders"):
        cite.load(folder)
    with pytest.raises(CiteError, match="include the right answers"):
        evaluate_saved(folder, tmp_path, tmp_path / "out", "train", "hdf5")
    with pytest.raises(CiteError, match="hdf5 only"):
        evaluate_saved(folder, shapes_root, tmp_path / "out")
    with pytest.raises(CiteError, match="have none"):
        run(*settings, "assign=coarse")


def test_the_moving_average_is_what_is_validated_and_saved(run, small, monkeypatch):
    steps, update = [], GroundingModule.on_train_batch_end

    def record(self, *arguments):
        update(self, *arguments)
        steps.append(self.network.classifier.weight.detach().cpu().clone())

    monkeypatch.setattr(GroundingModule, "on_train_batch_end", record)
    _, folder = run(*small, "optim.average=0.2", "optim.batch_size=8", "trainer.max_epochs=1")
    wanted = steps[0]
    for number, weight in enumerate(steps, start=1):
        wanted = wanted + (weight - wanted) / min(max(1, number / 4), 0.2 * 20)
    saved = read_tensors(folder / "model/weights.safetensors")["classifier.weight"]
    torch.testing.assert_close(saved, wanted)
    assert not torch.allclose(saved, steps[-1])
