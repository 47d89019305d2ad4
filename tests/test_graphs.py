"""OpenVINO's graphs against plain torch, and their place in the cache."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from PIL import Image
from test_vision import FAST
from torch.nn import functional as F

from cite import compiled
from cite.features import graphs
from cite.features.clip_tokens import load_tokenizer
from cite.features.detector import Detector
from cite.pipeline.cache import Cache

CPU = torch.device("cpu")


@pytest.fixture
def photo(shapes_root):
    return Image.open(shapes_root / "flickr30k-images/test0.jpg")


@pytest.fixture
def detector(tiny_detectors, tmp_path):
    def build(precision="auto"):
        source = Detector(model=str(tiny_detectors["owlvit"]), precision=precision)
        return source.place(Cache(tmp_path).runtime(CPU))

    return build


def test_a_float32_graph_matches_the_plain_layers(detector):
    source = detector("float32")
    plain, _ = source.portable()
    pixels, ids = torch.randint(256, (1, 96, 96, 3), dtype=torch.uint8), torch.randint(50, (3, 7))
    torch.testing.assert_close(
        source.network.detect(pixels), plain.detect(pixels), atol=1e-3, rtol=1e-3
    )
    found, wanted = (network.embed_tokens(ids).vectors() for network in (source.network, plain))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_texts_that_share_their_start_read_as_they_do_alone(detector):
    source = detector("float32")
    texts = ["a red hat", "hat", "a red", "a hat red", "hat", "red hat " * 20]
    plain, tokenizer = source.portable()
    alone = [plain.embed_tokens(torch.tensor([tokenizer.encode(text).ids])) for text in texts]
    wanted = torch.cat([phrase.vectors() for phrase in alone])
    torch.testing.assert_close(source.encode_phrases(texts).vectors(), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", FAST)
def test_a_phrase_owes_nothing_to_its_batch(detector, precision):
    phrases = ["hat", "a much longer one", "red"]
    together = detector(precision).encode_phrases(phrases).vectors()
    alone = detector(precision).encode_phrases(phrases[:1]).vectors()
    torch.testing.assert_close(together[:1], alone, atol=1e-5, rtol=0)
    plain = detector("float32").encode_phrases(phrases).vectors()
    assert F.cosine_similarity(together, plain).min() > 0.995


def test_graphs_are_kept_and_a_damaged_one_is_made_again(detector, photo, tmp_path, monkeypatch):
    wanted = detector().encode_photo(photo, "").features
    built, build = [], graphs.build_graph
    monkeypatch.setattr(graphs, "build_graph", lambda *given: built.append(1) or build(*given))
    assert torch.equal(detector().encode_photo(photo, "").features, wanted) and not built

    first, *_ = tmp_path.glob("graphs/*/*.graph")
    first.write_bytes(first.read_bytes()[:-9] + b"something")
    assert torch.equal(detector().encode_photo(photo, "").features, wanted) and len(built) == 1


def test_preloading_serves_only_the_graphs_that_are_wanted(detector, photo, tmp_path, monkeypatch):
    wanted = detector("float32").encode_photo(photo, "").features
    monkeypatch.setenv("CITE_CACHE", str(tmp_path))
    monkeypatch.setattr(compiled, "_preloading", {})
    compiled.preload_detector()
    assert len(compiled._preloading) == 3
    assert torch.equal(detector("float32").encode_photo(photo, "").features, wanted)
    assert not compiled._preloading


def test_a_graph_that_a_worker_compiles_gets_all_the_cores(detector, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    source = detector()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    source.prepare()
    notes = Cache(tmp_path).notes("graphs")
    assert {settings["options"]["INFERENCE_NUM_THREADS"] for _, settings in notes} == {2}


def test_a_cache_that_cannot_be_written_is_done_without(detector, photo, tmp_path):
    (tmp_path / "graphs").touch()
    assert detector().encode_photo(photo, "").features.isfinite().all()


def test_openvinos_analytics_are_never_imported():
    code = "import sys, cite.features.graphs; sys.exit(any('telemetry' in m for m in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_tokenizer_from_vocabulary_files_is_transformers(tmp_path):
    pieces = [chr(code) + end for code in range(33, 324) for end in ("", "</w>")]
    pieces += ["ha", "hat</w>", "'s</w>", "<|startoftext|>", "<|endoftext|>"]
    (tmp_path / "vocab.json").write_text(json.dumps({piece: n for n, piece in enumerate(pieces)}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\nh a\nha t</w>\n' s</w>\n")
    ours, theirs = (
        load_tokenizer(tmp_path, 16),
        transformers.CLIPTokenizer.from_pretrained(tmp_path),
    )
    for text in ("A man's hat!!", "24 cafe\u0301s 猫", "we'll <|endoftext|>", "hat " * 30):
        wanted = theirs(text, truncation=True, max_length=16, split_special_tokens=True).input_ids
        assert ours.encode(text).ids == wanted
