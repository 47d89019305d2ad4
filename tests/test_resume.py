import errno
import signal
import time

import pytest
import torch
from reference import experiment
from scripts import script, started
from test_commands import snapshot

import cite
from cite.errors import CiteError, DamagedFileError
from cite.grounding import run_folder
from cite.training import run as training_run
from cite.training.module import GroundingModule

BOTH_STAGES = ["optim.patience=2", "optim.min_gain=0.9", "trainer.max_epochs=9"]
NOISY = ["model.dropout=0.3", "optim.average=1", "assign.hard=true"]


class Killed(BaseException):
    pass


def train(overrides, folder):
    return cite.train(None, *overrides, run_dir=folder).metrics


def kill_in_epoch(epoch, overrides, folder):
    """Stop in the middle of an epoch, counted from 1. Returns the optimiser's name."""
    step, names = GroundingModule.training_step, []

    def dying(self, batch, index):
        if (self.current_epoch + 1, index) == (epoch, 1):
            names.append(type(self.trainer.optimizers[0]).__name__)
            raise Killed
        return step(self, batch, index)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(GroundingModule, "training_step", dying)
        train(overrides, folder)
    return names[0]


def outcome(folder):
    names = ("predictions.jsonl", "model/weights.safetensors", "model/config.json")
    return [(folder / name).read_bytes() for name in names]


@pytest.fixture(scope="module")
def left_alone(run, repeatable):
    return run(*repeatable, *BOTH_STAGES, *NOISY)


@pytest.mark.parametrize(("epoch", "optimiser"), [(2, "Adam"), (4, "SGD"), (5, "SGD")])
def test_a_stopped_run_ends_as_one_left_alone(repeatable, left_alone, tmp_path, epoch, optimiser):
    overrides = [*repeatable, *BOTH_STAGES, *NOISY]
    assert kill_in_epoch(epoch, overrides, tmp_path) == optimiser
    metrics = train(overrides, tmp_path)
    assert (metrics["resumed_from_epoch"], metrics["epochs"]) == (epoch - 1, 5)
    assert left_alone[0]["resumed_from_epoch"] is None
    assert outcome(tmp_path) == outcome(left_alone[1])
    assert not list(tmp_path.glob("*.ckpt"))


def test_the_cosine_schedule_continues_too(run, repeatable, on_detector, tmp_path):
    overrides = [*repeatable, *on_detector, "trainer.max_epochs=3", "optim.batch_size=32"]
    kill_in_epoch(3, overrides, tmp_path)
    train(overrides, tmp_path)
    assert outcome(tmp_path) == outcome(run(*overrides)[1])


@pytest.mark.parametrize("stage", ["calibrate", "Evaluation"])
def test_a_run_stopped_after_its_last_epoch_trains_no_more(repeatable, left_alone, tmp_path, stage):
    overrides = [*repeatable, *BOTH_STAGES, *NOISY]

    def die(*_):
        raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(training_run, stage, die)
        train(overrides, tmp_path)
    with pytest.raises(CiteError, match="photos or phrases have changed"):
        training_run.train(experiment(*overrides, "dataset.train_photos=39"), tmp_path)
    assert train(overrides, tmp_path)["resumed_from_epoch"] == 5
    assert outcome(tmp_path) == outcome(left_alone[1])


def test_a_full_disk_leaves_the_checkpoint_whole(repeatable, tmp_path, monkeypatch):
    overrides = [*repeatable, "trainer.max_epochs=3"]
    kill_in_epoch(2, overrides, tmp_path)
    before = (tmp_path / "last.ckpt").read_bytes()

    def fill_up(_, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(CiteError, match=r"last\.ckpt.*No space"):
        patch.setattr(torch, "save", fill_up)
        train(overrides, tmp_path)
    assert (tmp_path / "last.ckpt").read_bytes() == before
    assert not list(tmp_path.glob(".*partial"))

    with pytest.raises(CiteError, match="photos or phrases have changed"):
        training_run.train(experiment(*overrides, "dataset.train_photos=39"), tmp_path)
    middle = len(before) // 2
    (tmp_path / "last.ckpt").write_bytes(before[:middle] + b"rot" + before[middle + 3 :])
    with pytest.raises(DamagedFileError, match="Delete it"):
        train(overrides, tmp_path)


def test_only_the_same_settings_continue_a_run(tmp_path):
    settings = {"features": {}, "model": {"K": 4}, "cache_dir": "here"}
    with run_folder.claim(tmp_path, settings | {"model": {"K": 2}}):
        pass  # it leaves nothing to lose
    with run_folder.claim(tmp_path, settings):
        (tmp_path / "last.ckpt").touch()
    with run_folder.claim(tmp_path, settings | {"cache_dir": "there"}):
        pass
    refused = run_folder.claim(tmp_path, {"model": {"K": 2}})
    with pytest.raises(CiteError, match=r"different settings: model.K=4 \(now 2\)"), refused:
        pass
    with pytest.raises(CiteError, match="never overwritten"), run_folder.claim(tmp_path):
        pass


def test_ctrl_c_reaches_the_caller(repeatable, tmp_path, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(GroundingModule, "training_step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(repeatable, tmp_path)
    assert signal.getsignal(signal.SIGINT) is handler


def test_sigterm_is_a_failure_that_says_how_to_continue(repeatable, tmp_path):
    overrides = [*repeatable, "trainer.max_epochs=99", "optim.patience=99", "run_dir=run"]
    process = started("train.py", *overrides, cwd=tmp_path, logs=tmp_path)
    while not (tmp_path / "run/last.ckpt").exists() and process.is_alive():
        time.sleep(0.01)
    process.terminate()
    process.join()
    last = (tmp_path / "stderr").read_text().splitlines()[-1]
    assert process.exitcode == 1 and "SIGTERM" in last and f"run_dir={tmp_path / 'run'}" in last


def test_a_real_kill(repeatable, run, tmp_path):
    overrides = [*repeatable, *NOISY, "trainer.max_epochs=8"]
    process = started("train.py", *overrides, "run_dir=run", cwd=tmp_path, logs=tmp_path)
    while not (tmp_path / "run/last.ckpt").exists() and process.is_alive():
        time.sleep(0.01)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert "metrics.json" not in {path.name for path in snapshot(tmp_path)}
    again = script("train.py", *overrides, "run_dir=run", cwd=tmp_path)
    assert "Continuing after epoch" in again.stderr and "Warning" not in again.stderr, again.stderr
    assert outcome(tmp_path / "run") == outcome(run(*overrides)[1])
