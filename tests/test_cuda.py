"""The GPU's fast path against plain torch on the CPU, and every command on it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from cite.cli.main import main
from cite.features.detector import Detector
from cite.matching.matcher import METHODS
from cite.runtime import Runtime, choose_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=[("float32", 0.9999), ("auto", 0.99)])
def detectors(request, tiny_detectors):
    """On the GPU and on the CPU, and the least cosine between their features."""
    precision, least = request.param
    folder = str(tiny_detectors["owlvit"])
    fast = Detector(model=folder, precision=precision).place(Runtime(choose_device("cuda")))
    return fast, Detector(model=folder, precision="float32"), least


def test_threads_get_their_own_photos_features(detectors, shapes_root):
    fast, plain, least = detectors
    paths = sorted(shapes_root.glob("flickr30k-images/test*.jpg"))

    def encode(path, source=fast):
        return source.encode_photo(Image.open(path), "").features.cpu()

    with ThreadPoolExecutor(4) as pool:
        batched = list(pool.map(encode, paths))
    for path, features in zip(paths, batched, strict=True):
        assert F.cosine_similarity(features, encode(path, plain)).mean() > least


def test_phrases_owe_nothing_to_padding(detectors):
    fast, plain, least = detectors
    for phrases in (["a longer one", "red"], ["hat"], ["x" * 30]):
        found, wanted = (source.encode_phrases(phrases).embeddings for source in (fast, plain))
        assert F.cosine_similarity(found.cpu(), wanted).min() > least


def test_both_recipes_train_and_every_command_runs(
    run, small, on_detector, tiny_siglip, shapes_root, capsys, monkeypatch
):
    monkeypatch.setattr(METHODS["default"], "descriptions", METHODS["default"].descriptions[:8])
    quick = ["trainer.accelerator=cuda", "trainer.max_epochs=1", "workers=1"]
    paper, reader = (str(run(*small, *own, *quick)[1]) for own in ([], on_detector))
    photos = shapes_root / "flickr30k-images"
    photo, models = str(photos / "test0.jpg"), ["--encoder", str(tiny_siglip), "--detector", reader]
    for command in (
        ["ground", photo, "a red circle", "--checkpoint", paper],
        ["ground", photo, "the left circle", "--checkpoint", reader],
        ["detect", photo, "circle", "--threshold", "0", "--checkpoint", reader],
        ["match", photo, "a red circle above a square", *models],
        ["search", str(photos), "a red circle", "--top", "2", *models],
    ):
        capsys.readouterr()
        main([*command, "--device", "cuda", "--json"])
        assert '"score"' in capsys.readouterr().out
