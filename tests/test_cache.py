import shutil
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image
from reference import experiment

from cite.cli.main import main
from cite.errors import CiteError
from cite.features.pixels import Pixels
from cite.pipeline import phrase_store
from cite.pipeline.cache import Cache
from cite.storage import read_tensors
from cite.training.preparation import prepare


@pytest.fixture
def root(shapes_root, tmp_path):
    copy = shutil.copytree(shapes_root, tmp_path / "data")
    for split, count in {"train": 6, "val": 2, "test": 2}.items():
        (copy / f"{split}.txt").write_text("\n".join(f"{split}{n}" for n in range(count)))
    return copy


@pytest.fixture
def opened(small, root, tmp_path):
    def open_splits(*overrides):
        places = [f"dataset.root={root}", f"cache_dir={tmp_path / 'cache'}"]
        return prepare(experiment(*small, *places, *overrides))[1]

    return open_splits


@pytest.fixture
def encoded(monkeypatch):
    """The photos that the region encoder has been given."""
    seen, real = set(), Pixels.encode
    monkeypatch.setattr(
        Pixels,
        "encode",
        lambda self, photo, boxes: seen.add(photo.tobytes()) or real(self, photo, boxes),
    )
    return seen


def entries(tmp_path, kind):
    return sorted((tmp_path / "cache" / kind).rglob("*.safetensors"))


def has_targets(split, place=0):
    found = split.regions(place).boxes.tolist()
    return [list(phrase.targets[0]) in found for phrase in split.photos.samples[place].phrases]


def test_subsets_and_sweeps_share_features(opened, encoded):
    opened()
    assert len(encoded) == 10
    encoded.clear()
    opened("dataset.train_photos=3", "model.K=2", "assign=kmeans", "seed=5")
    assert not encoded


def test_features_take_two_bytes_or_one(opened, tmp_path):
    halves = opened()["val"].regions(0).features
    assert {read_tensors(path)["features"].dtype for path in entries(tmp_path, "regions")} == {
        torch.half
    }
    torch.testing.assert_close(
        opened("cache_storage=uint8")["val"].regions(0).features, halves, atol=2e-3, rtol=0
    )
    assert sum("levels" in read_tensors(path) for path in entries(tmp_path, "regions")) == 10


def test_live_features_are_the_cached_ones(opened, tmp_path):
    live = opened("cache_storage=none")["train"].regions(0)
    assert not entries(tmp_path, "regions") and not entries(tmp_path, "proposals")
    cached = opened()["train"].regions(0)
    assert torch.equal(live.features, cached.features) and torch.equal(live.boxes, cached.boxes)


def test_a_changed_photo_setting_or_annotation_is_never_served_stale(opened, root, encoded):
    before = opened()["val"].regions(0)
    path = root / "flickr30k-images/val0.jpg"
    Image.open(path).rotate(90).save(path)
    encoded.clear()
    assert not torch.equal(opened()["val"].regions(0).boxes, before.boxes)
    assert len(encoded) == 1
    assert opened("regions.grid=2")["val"].regions(0).features.shape[1] == 16
    assert len(opened("proposals.count=3")["val"].regions(0).boxes) == 3

    shutil.copyfile(root / "Annotations/train1.xml", root / "Annotations/train0.xml")
    train = opened()["train"]
    assert train.photos.samples[0].phrases[0].boxes == train.photos.samples[1].phrases[0].boxes
    assert all(has_targets(train))


def test_changed_weights_change_the_key(tmp_path):
    from cite.features import REGION_ENCODERS

    identities = []
    for content in (b"first", b"other"):
        (tmp_path / "own.pth").write_bytes(content)
        identities.append(
            REGION_ENCODERS.build({"name": "timm", "weights": tmp_path / "own.pth"}).identity()
        )
    assert identities[0] != identities[1]


def test_a_photo_moved_from_train_to_test_leaves_its_answers_behind(opened, root):
    trained_on = opened()["train"]
    assert all(has_targets(trained_on))
    with_truth = len(trained_on.regions(0).boxes)
    (root / "test.txt").write_text("train0")
    (root / "train.txt").write_text("train1\ntrain2")
    tested = opened()["test"]
    assert not any(has_targets(tested))
    assert len(tested.regions(0).boxes) == with_truth - 4


def test_a_photo_in_both_train_and_test_is_not_trained_on(opened, root):
    shutil.copyfile(root / "flickr30k-images/test0.jpg", root / "flickr30k-images/train0.jpg")
    train = opened()["train"]
    assert "train0" not in [sample.id for sample in train.photos.samples]
    assert train.photos.shared_images == 1


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: data[:-3] + b"\x01\x02\x03", lambda data: b""],
    ids=["cut", "altered", "empty"],
)
def test_damaged_entries_are_recomputed(opened, tmp_path, damage):
    opened()
    files = [
        path
        for path in (tmp_path / "cache").rglob("*")
        if path.suffix in (".safetensors", ".jsonl")
    ]
    intact = {path: path.read_bytes() for path in files}
    assert {path.relative_to(tmp_path / "cache").parts[0] for path in files} == {
        "index",
        "proposals",
        "regions",
        "truth",
        "text",
        "phrases",
    }
    for path, data in intact.items():
        path.write_bytes(damage(data))
    opened()
    assert {path: path.read_bytes() for path in files} == intact


def test_an_interrupted_extraction_resumes(opened, tmp_path, encoded, monkeypatch):
    counting = Pixels.encode

    def interrupted(self, photo, boxes):
        if len(entries(tmp_path, "regions")) >= 4:
            raise KeyboardInterrupt
        return counting(self, photo, boxes)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("cite.runtime.MAX_WORKERS", 1)
        patch.setattr(Pixels, "encode", interrupted)
        opened()
    encoded.clear()
    opened()
    assert len(encoded) == 6


def test_two_runs_share_a_cache(small, root, tmp_path):
    overrides = [*small, f"dataset.root={root}", f"cache_dir={tmp_path / 'cache'}"]
    runs = [experiment(*overrides) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda run: prepare(run)[1]["val"].queries([0, 1]), runs)
    assert torch.equal(first.photos[1].features, second.photos[1].features)
    assert torch.equal(first.phrases.vectors(), second.phrases.vectors())
    assert len(entries(tmp_path, "regions")) == 10 and len(entries(tmp_path, "text")) == 1


def test_too_little_disk_is_reported_first(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(CiteError, match=r"need 180 kB.* 1\.00 kB free"):
        opened()
    assert not entries(tmp_path, "regions")


def test_phrases_beyond_the_table_are_encoded_live(opened, monkeypatch):
    whole = opened()["train"].queries([0, 1, 2]).phrases.vectors()
    monkeypatch.setattr(phrase_store, "TABLE_PHRASES", 3)
    bounded = opened()["train"]
    assert len(bounded.phrases.rows) == 3
    torch.testing.assert_close(
        bounded.queries([0, 1, 2]).phrases.vectors(), whole, atol=1e-3, rtol=0
    )


def test_the_cache_command_prunes_only_what_it_is_told_to(opened, tmp_path, capsys):
    opened()
    cache, where = Cache(tmp_path / "cache"), ["--cache-dir", str(tmp_path / "cache")]
    (cache.folder / "regions/mine").mkdir()
    key = next(group.key for group in cache.groups() if group.kind == "text")
    main(["cache", *where])
    assert key in capsys.readouterr().out
    with pytest.raises(SystemExit, match="Say what to prune"):
        main(["cache", "prune", *where])
    main(["cache", "prune", "--older-than", "1", *where])
    main(["cache", "prune", key, *where])
    assert not entries(tmp_path, "text") and entries(tmp_path, "regions")
    main(["cache", "prune", "--all", *where])
    assert not cache.groups() and (cache.folder / "regions/mine").exists()
