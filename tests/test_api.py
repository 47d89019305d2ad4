"""`cite.train` and `cite.evaluate`, mixtures, and the choice of precision."""

import json
import logging
import shutil

import hydra
import numpy as np
import pytest
import torch
from formats import WRITERS, read

import cite
from cite.datasets import recognise
from cite.runtime import choose_encoder_precision
from cite.training.config import REGISTRIES, compose

QUICK = {"recipe": "demo", "trainer": {"max_epochs": 2, "precision": "32-true"}}


def test_keywords_are_the_scripts_settings(run, small, shapes_root, predictions, tmp_path):
    root = shutil.copytree(shapes_root, tmp_path / "my ${photos}, 'all' = (1)")
    settings = {"assign": {"name": "kmeans", "soft": True}, "paper": {"K": 3}, "seed": np.int64(2)}
    done = cite.train(root, "model.M=8", run_dir=tmp_path / "${run}", **QUICK, **settings)
    metrics, folder = run(
        *small, "assign=kmeans", "assign.soft=true", "model.K=3", "seed=2", "model.M=8"
    )
    assert done.folder == tmp_path / "${run}" and predictions(done.folder) == predictions(folder)
    assert done.metrics == json.loads((done.folder / "metrics.json").read_text())
    again = cite.evaluate(done, root, run_dir=tmp_path / "again", detector_baseline=False)
    assert again["accuracy"] == metrics["accuracy"]
    assert cite.load(done).model.config.assignment["seed"] == 2


def test_a_config_folder_of_ones_own(tmp_path):
    (tmp_path / "assign").mkdir()
    (tmp_path / "assign/soft.yaml").write_text("{name: kmeans, soft: true}")
    values = compose("train", settings={"assign": "soft"}, config_dir=tmp_path).values
    assert values["assign"] == {"name": "kmeans", "soft": True}


def test_a_call_leaves_its_callers_state_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("cite")
    before = log.level, list(log.handlers)
    with hydra.initialize_config_dir(str(tmp_path)):
        first, second = (
            cite.train({"name": "shapes", "train": 8, "val": 2, "test": 2}, **QUICK) for _ in "12"
        )
        assert hydra.compose(overrides=["+own=1"]) == {"own": 1}
    assert first.folder != second.folder and first.metrics["images"] == 2
    assert (log.level, log.handlers) == before and torch.tensor(1e-40) * 1 > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_epochs": 3}, "max_epochs=3: Extra inputs"),
        ({"model": {"k": 3}}, "model.k=3"),
        ({"assign": "nearest"}, "assign/nearest"),
        ({"study": "table3"}, "sweep"),
        ({"optim": 0.1}, "optim=0.1"),
        ({"trainer": 3}, "trainer=3"),
        ({"trainer": {"callbacks": [object()]}}, "only text, paths"),
    ],
)
def test_bad_keywords_are_named(shapes_root, tmp_path, settings, message):
    with pytest.raises(cite.CiteError, match=message):
        cite.train(shapes_root, run_dir=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("group", "name"), [("model", "ranker"), ("dataset", "coco")])
def test_a_config_shows_the_defaults_of_its_class(group, name):
    values = compose("train", ["recipe=detector", f"{group}={name}"]).values[group]
    defaults = REGISTRIES[group].find(name).defaults()
    assert {key for key in values if values[key] != defaults[key]} <= {"name", "root"}


@pytest.mark.parametrize("write", WRITERS)
def test_each_format_is_recognised(shapes_root, tmp_path, write):
    name = write(*read("flickr30k", shapes_root), tmp_path)
    assert recognise(tmp_path) == name


def test_a_mixture(shapes_root, tmp_path, predictions):
    other = shutil.copytree(shapes_root, tmp_path / "other")
    rows = ["image,phrase,x0,y0,x1,y1,split"]
    for number in range(6):  # ids that the first part has too, on other photos
        path = other / f"flickr30k-images/test{number}.jpg"
        path.write_bytes(path.read_bytes() + b"other")
        rows.append(f"{path.name},everything,0,0,160,160,{'val' if number < 2 else 'train'}")
    (other / "flickr30k-images/labels.csv").write_text("\n".join(rows))
    parts = {"drawn": shapes_root, "mine v1.0": {"root": other / "flickr30k-images", "weight": 2.5}}
    done = cite.train(parts, run_dir=tmp_path / "run", **QUICK)

    drawn, mine = done.metrics["by_dataset"].values()
    assert [(part["split"], part["phrases"]) for part in (drawn, mine)] == [
        ("test", 40),
        ("val", 2),
    ]
    assert (done.metrics["train_images"], done.metrics["train_phrases"]) == (44, 160 + 10)
    assert {row["dataset"] for row in predictions(done.folder)} == {"drawn"}
    plain = {"detector_baseline": False}
    alone = cite.evaluate(done, shapes_root, run_dir=tmp_path / "alone", **plain)
    assert drawn["accuracy"] == alone["accuracy"]
    val = cite.evaluate(done, parts, split="val", run_dir=tmp_path / "val", **plain)["by_dataset"]
    mean = np.mean([part["accuracy"] for part in val.values()])
    assert done.metrics["val_accuracy"] == pytest.approx(mean)

    typed = f"dataset.parts={{a:{shapes_root},b:{{root:{other},weight:0}}}}"
    with pytest.raises(cite.CiteError, match=r"dataset\.parts\.b\.weight=0"):
        cite.train(None, typed, run_dir=tmp_path / "bad")


def test_a_saved_models_precision_can_be_chosen(trained_reader, shapes_root, tmp_path):
    fastest, folder = choose_encoder_precision("auto", torch.device("cpu")), trained_reader[1]
    photo = shapes_root / "flickr30k-images/test0.jpg"
    saved, fast = (cite.load(folder, "cpu", p).ground(photo, "red") for p in (None, "auto"))
    assert (saved == fast) == (fastest == "float32")

    on_cpu = ["trainer.accelerator=cpu", "split=val"]
    metrics = cite.evaluate(
        folder, shapes_root, *on_cpu, "detector.precision=auto", run_dir=tmp_path
    )
    assert metrics["precision"]["detector"] == fastest
    for override in ("detector.model=other", "regions.precision=int8", "model.K=2"):
        with pytest.raises(cite.CiteError, match="the saved model decides"):
            cite.evaluate(folder, shapes_root, override, run_dir=tmp_path / "refused")
    with pytest.raises(cite.CiteError, match="precision=half"):
        cite.load(folder, precision="half")
