"""What earlier releases wrote must open, answer and resume. See stored/make_format_1.py."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import cite
from cite.cli.main import main
from cite.grounding.loading import BUNDLED, EARLIER, TODAYS
from cite.grounding.run_folder import AlreadyFinished
from cite.storage import read_tensors

RUNS = ["paper", "detector", "hdf5"]


@pytest.fixture(autouse=True)
def format_1(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "stored/format_1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def settings(name):
    return Path(f"{name}.txt").read_text().split()


@pytest.mark.parametrize("name", RUNS)
def test_a_model_answers_as_it_did(name, predictions):
    data = [setting for setting in settings(name) if setting.startswith("dataset")]
    cite.evaluate(f"finished/{name}", None, *data, run_dir="now", detector_baseline=False)
    for now, then in zip(
        predictions(Path("now")), predictions(Path("finished", name)), strict=True
    ):
        assert now["box"] == pytest.approx(then["box"], abs=0.1)
        assert now["presence"] == pytest.approx(then["score"], abs=5e-3)
    if name != "hdf5":
        grounder = cite.load(f"finished/{name}")
        (hit,) = grounder.ground(f"data/flickr30k-images/{then['image']}.jpg", then["phrase"])
        assert hit.box == pytest.approx(then["box"], abs=0.1)


@pytest.mark.parametrize("name", RUNS)
def test_a_killed_run_ends_where_it_would_have(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a GPU draws other dropout
    metrics = cite.train(None, *settings(name), run_dir=f"killed/{name}").metrics
    assert (metrics["resumed_from_epoch"], metrics["epochs"]) == (2, 4)
    now, then = (
        read_tensors(Path(state, name, "model/weights.safetensors"))
        for state in ("killed", "finished")
    )
    for key in (key for key in then if then[key].is_floating_point()):
        torch.testing.assert_close(now[key], then[key], atol=5e-3, rtol=1e-2, msg=key)


def test_a_run_from_the_earlier_bundled_model_goes_on_from_that_one(monkeypatch):
    def stop(module):
        if module.current_epoch == 1:
            raise KeyboardInterrupt

    data = [setting for setting in settings("detector") if setting.startswith(("data", "cache"))]
    command = [*data, "recipe=detector", "init_from=bundled", "trainer.max_epochs=2", "run_dir=run"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(BUNDLED, TODAYS, Path("finished/detector"))
        patch.setattr("cite.training.module.GroundingModule.on_train_epoch_start", stop)
        cite.train(None, *command)
    recorded = Path("run/config.yaml")
    recorded.write_text(recorded.read_text().replace(TODAYS, "bundled"))  # as 0.5 wrote it
    monkeypatch.setitem(BUNDLED, TODAYS, Path("finished/paper"))
    monkeypatch.setitem(BUNDLED, EARLIER, Path("finished/detector"))
    assert cite.train(None, *command).metrics["resumed_from_epoch"] == 1


def test_a_checkpoint_still_notices_changed_data():
    sentence = Path("data/Sentences/val0.txt")
    sentence.write_text(sentence.read_text().replace("the", "one"))
    with pytest.raises(cite.CiteError, match="have changed"):
        cite.train(None, *settings("detector"), run_dir="killed/detector")


def test_run_folders_are_reported_exported_and_known_as_finished(capsys):
    main(["report", "finished", "--json"])
    assert len(json.loads(capsys.readouterr().out)["systems"]) == len(RUNS)
    main(["export", "coco", "--coco", "finished/detector"])
    assert len(json.loads(Path("coco/results.json").read_text())) == 12
    for name in RUNS:
        with pytest.raises(AlreadyFinished):
            cite.train(None, *settings(name), run_dir=f"finished/{name}")


@pytest.mark.parametrize("version", [2, 3, 5])
def test_a_model_of_a_later_format_lacks_only_what_has_a_default(version, tmp_path):
    grounder, photo = cite.load("finished/detector"), "data/flickr30k-images/test0.jpg"
    grounder.model.save(tmp_path / "model")
    path = tmp_path / "model/config.json"
    config = json.loads(path.read_text()) | {"format_version": version}
    del config["detected"], config["calibration"]["unsure"], config["calibration"]["support"]
    if version < 4:
        del config["calibration"]["power"]
    if version == 2:
        for key in ("classes", "detection", "detail", "has_base"):
            del config[key]
        del config["calibration"]["accuracy"]
    path.write_text(json.dumps(config))
    assert cite.load(path.parent).ground(photo, "red") == grounder.ground(photo, "red")
