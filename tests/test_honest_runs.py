"""A run reports only what it may, ends in a way that says what happened, and heeds its settings."""

import json
import shutil

import pytest
import torch
from formats import read, table
from lightning.pytorch.callbacks import LambdaCallback
from reference import experiment
from scripts import script
from test_resume import kill_in_epoch, outcome, train

import cite
from cite.cli.main import main
from cite.cli.summary import describe
from cite.errors import CiteError
from cite.features.detector import Detector
from cite.training.data import GroundingData
from cite.training.module import GroundingModule
from cite.training.preparation import prepare
from cite.training.schedule import Schedule

ONCE = "trainer.max_epochs=1"


def test_photos_that_were_trained_on_are_never_scored_as_test(shapes_root, tmp_path, predictions):
    table(*read("flickr30k", shapes_root), data := tmp_path / "data")
    rows = (row.split(",")[:6] for row in (data / "boxes.csv").read_text().splitlines())
    (data / "boxes.csv").write_text("\n".join(map(",".join, rows)))  # without the splits
    run = cite.train(data, "recipe=demo", "dataset.seed=1", ONCE, run_dir=tmp_path / "run")
    model = shutil.copytree(run.folder / "model", tmp_path / "moved")

    def scored(name, *overrides):
        overrides = [*overrides, "detector_baseline=false"]
        metrics = cite.evaluate(model, data, *overrides, run_dir=tmp_path / name)
        return {row["image"] for row in predictions(tmp_path / name)}, metrics

    assert scored("same")[0] == {row["image"] for row in predictions(run.folder)}
    held_out = {s.id for split, s in read("table", data, seed=1)[1] if split != "train"}
    other, metrics = scored("other", "dataset.seed=0", "dataset.test_fraction=0.5")
    assert other and other <= held_out and metrics["trained_on_images"] > len(other)
    assert "photos that the model was trained on" in describe(metrics, tmp_path)

    model = run.folder / "model"  # as an earlier release left it
    (model / "trained_on.safetensors").unlink()
    config = json.loads((model / "config.json").read_text())
    del config["training"]["splitting"]
    (model / "config.json").write_text(json.dumps(config))
    assert scored("earlier")[0] == {row["image"] for row in predictions(run.folder)}


@pytest.mark.parametrize("setting", ["trainer.max_epochs=3", "workers=2", "logger=tensorboard"])
def test_an_evaluation_refuses_what_only_training_heeds(trained, shapes_root, tmp_path, setting):
    with pytest.raises(CiteError, match="an evaluation trains nothing"):
        cite.evaluate(trained[1], shapes_root, setting, run_dir=tmp_path)


def test_an_unused_caption_is_reported_in_python_too(trained, trained_reader, shapes_root, caplog):
    photo = shapes_root / "flickr30k-images/test0.jpg"
    cite.load(trained[1]).ground(photo, "a circle", caption="a circle")
    cite.load(trained_reader[1]).ground(photo, ["a circle", "a square"], caption="a circle")
    assert "does not use captions" in caplog.text and "'a square' is not in" in caplog.text
    assert "'a circle' is not in" not in caplog.text


def test_a_parents_photos_count_too(trained, run, small, shapes_root, tmp_path):
    root = shutil.copytree(shapes_root, tmp_path / "data")
    lists = {"train": "test0\ntest1\ntest2", "test": "train0\ntrain1"}
    for split, photos in lists.items():
        (root / f"{split}.txt").write_text(photos)
    with pytest.raises(CiteError, match="trained on all these test photos"):
        run(*small, f"dataset.root={root}", f"init_from={trained[1]}")
    (root / "test.txt").write_text("train0\ntest5")
    metrics, _ = run(*small, f"dataset.root={root}", f"init_from={trained[1]}", ONCE)
    assert (metrics["images"], metrics["trained_on_images"]) == (1, 1)


def test_divergence_is_a_failure(trained, small, tmp_path, monkeypatch):
    with pytest.raises(CiteError, match="diverged: the loss became"):
        train([*small, "optim.lr=10"], tmp_path / "a")
    monkeypatch.setattr(
        GroundingModule,
        "on_train_start",
        lambda module: module.network.classifier.weight.data.mul_(-0.1),
    )
    for _ in range(2):  # the second finds the checkpoint of its last epoch
        with pytest.raises(CiteError, match="diverged: val fell"):
            train([*small, f"init_from={trained[1]}", ONCE], tmp_path / "b")
    assert not list(tmp_path.glob("*/model"))


def test_batch_norm_is_saved_with_the_statistics_of_its_weights(run, small):
    """After three steps, the running ones are still mostly those that it starts with."""
    network = cite.load(run(*small, ONCE, "optim.average=1")[1], "cpu").model.network
    settings = experiment(*small, "trainer.accelerator=cpu")
    splits = prepare(settings).splits
    batch = GroundingData(splits["train"], splits["val"], settings).train[list(range(40)), 0]
    saved, own = (
        net.forward_training(batch)[0].logits for net in (network.train(t) for t in (False, True))
    )
    assert saved.std().item() == pytest.approx(own.std().item(), rel=0.3)


def test_patience_lasts_longer_where_an_epoch_has_few_steps():
    usual, typed = (experiment(*given).optimisation for given in ([], ["optim.patience=2"]))
    assert [usual.patience_for(3), usual.patience_for(100), typed.patience_for(3)] == [20, 5, 2]


def test_a_continued_run_keeps_its_precision_or_is_refused(
    small, on_detector, tmp_path, monkeypatch
):
    settings = [*small, *on_detector, "detector.precision=auto", "trainer.precision=auto"]
    settings += ["trainer.accelerator=cpu", "optim.batch_size=80"]

    def hardware(has):
        for kind in ("has_int8", "has_bfloat16"):
            monkeypatch.setattr(f"cite.runtime.{kind}", lambda _: has)

    hardware(False)
    kill_in_epoch(2, settings, tmp_path / "run")
    checkpoint = torch.load(shutil.copytree(tmp_path / "run", tmp_path / "fast") / "last.ckpt")
    checkpoint["callbacks"]["EachEpoch"]["begun"]["precisions"]["detector"] = "int8"
    torch.save(checkpoint, tmp_path / "fast/last.ckpt")
    with pytest.raises(CiteError, match=r"began with detector\.precision=int8"):
        train(settings, tmp_path / "fast")
    hardware(True)
    assert train(settings, tmp_path / "run")["precision"] == {
        "detector": "float32",
        "network": "32-true",
    }


def test_an_earlier_owlv2_run_and_model_keep_their_grey_padding(
    small, on_detector, tiny_detectors, tmp_path
):
    settings = [
        *small,
        *on_detector,
        f"detector.model={tiny_detectors['owlv2']}",
        "optim.batch_size=80",
    ]
    kill_in_epoch(2, settings, tmp_path)
    checkpoint = torch.load(tmp_path / "last.ckpt")
    del checkpoint["callbacks"]["EachEpoch"]["begun"]
    checkpoint["callbacks"]["EachEpoch"]["format_version"] = 2
    torch.save(checkpoint, tmp_path / "last.ckpt")
    train(settings, tmp_path)
    config = json.loads((path := tmp_path / "model/config.json").read_text())
    assert config["features"].pop("padding") == 128 != Detector().padding
    path.write_text(json.dumps(config | {"format_version": 6}))
    assert cite.load(tmp_path).model.source.padding == 128


def test_workers_share_no_memory_and_survive_a_cache_miss(run, repeatable, tmp_path, monkeypatch):
    alone = outcome(run(*repeatable)[1])
    main_process, encode = (
        torch.multiprocessing.current_process(),
        cite.features.pixels.Pixels.encode,
    )

    def lose_some(schedule, trainer, module):
        for entry in list(tmp_path.glob("regions/*/*/*"))[:2]:
            entry.unlink()

    def only_here(*given):
        assert torch.multiprocessing.current_process() is main_process
        return encode(*given)

    def not_shared(schedule, trainer, module, batch, index):
        assert trainer.train_dataloader.num_workers == 2 and not batch.regions.is_shared()

    monkeypatch.setattr("cite.features.pixels.Pixels.encode", only_here)
    monkeypatch.setattr(Schedule, "on_train_start", lose_some)
    monkeypatch.setattr(Schedule, "on_train_batch_start", not_shared)
    assert outcome(run(*repeatable, "workers=2", f"cache_dir={tmp_path}")[1])[:2] == alone[:2]


class Recording(LambdaCallback):
    def __init__(self, path):
        super().__init__(on_train_end=lambda *_: open(path, "x").close())  # noqa: PTH123


def test_a_users_callbacks_and_plugins_join_ours(run, small, tmp_path):
    callback = f"+trainer.callbacks=[{{_target_:{__name__}.Recording,path:{tmp_path}/ended}}]"
    plugin = "+trainer.plugins=[{_target_:lightning.pytorch.plugins.TorchSyncBatchNorm}]"
    assert run(*small, ONCE, callback, plugin)[0]["epochs"] == 1 and (tmp_path / "ended").exists()
    for given, message in {
        "[mine]": "by its class",
        "[{_target_:no.Such}]": r"no\.Such",
        "[{_target_:lightning.pytorch.callbacks.ModelCheckpoint}]": "its own checkpoint",
    }.items():
        with pytest.raises(CiteError, match=message):
            run(*small, f"+trainer.callbacks={given}")


def test_a_run_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    done = script("train.py", "run_dir=file/run", cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert "file/run" in done.stderr and "run_dir" in done.stderr


def test_the_cache_is_not_pruned_under_a_run(small, tmp_path, monkeypatch):
    prune = ["cache", "prune", "--all", "--cache-dir", str(tmp_path / "cache")]
    monkeypatch.setattr("cite.training.run.prepare", lambda _: main(prune))
    with pytest.raises(SystemExit, match="A run is using"):
        train([*small, f"cache_dir={tmp_path / 'cache'}"], tmp_path / "run")
    (tmp_path / f"cache/jobs/{'0' * 32}.lock").touch()  # as a killed run leaves it
    main(prune)
    assert not list(tmp_path.glob("cache/jobs/*"))
