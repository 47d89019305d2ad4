"""Needs only gensim and pytest: `.ci/run` runs it on Python 3.13, with --noconftest."""

import gzip
import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

models = pytest.importorskip("gensim.models")
calls = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parent.parent / "cite/features/gensim_calls.py"))
)

WORDS = ["Dog", "red", "green", "dog", "hat", "shirt", "New_York"]


@pytest.mark.parametrize("form", ["text", "binary", "glove", "gzip"])
def test_word2vec_files(tmp_path, form):
    path, keyed = tmp_path / "vectors", models.KeyedVectors(6)
    keyed.add_vectors(WORDS, np.random.default_rng(0).normal(size=(len(WORDS), 6)))
    keyed.save_word2vec_format(
        str(path), binary=form in ("binary", "gzip"), write_header=form != "glove"
    )
    if form == "gzip":
        path = tmp_path / "vectors.gz"
        path.write_bytes(gzip.compress((tmp_path / "vectors").read_bytes()))
    words, table = calls.read(path, 1000, ["hat", "zebra"])
    assert words == WORDS
    np.testing.assert_allclose(table, keyed.vectors, atol=1e-5)
    assert calls.read(path, 5, [])[0] == WORDS[:5]


def test_fasttext_spells_training_words(tmp_path):
    model = models.FastText([WORDS], vector_size=6, min_count=1, bucket=100)
    models.fasttext.save_facebook_model(model, str(tmp_path / "model.bin"))
    words, table = calls.read(tmp_path / "model.bin", 1000, ["shirts"])
    np.testing.assert_allclose(table[words.index("shirts")], model.wv["shirts"], atol=1e-6)


def test_pickles_and_other_files_are_refused(tmp_path):
    (tmp_path / "model.kv").write_bytes(pickle.dumps({}))
    (tmp_path / "notes.txt").write_text("these are not vectors\nat all\n")
    for name, message in {"model.kv": "pickle", "notes.txt": "convert"}.items():
        with pytest.raises(ValueError, match=message):
            calls.read(tmp_path / name, 10, [])


def test_training_repeats_for_a_seed():
    first, again, other = (calls.train([WORDS] * 3, 8, seed) for seed in (0, 0, 1))
    assert sorted(first[0]) == sorted(WORDS) and first[1].shape == (len(WORDS), 8)
    assert np.array_equal(first[1], again[1]) and not np.array_equal(first[1], other[1])


def test_a_download_gives_its_path_and_runs_no_loader(monkeypatch):
    monkeypatch.setattr("gensim.downloader.load", lambda name, return_path: return_path and name)
    assert calls.download("vectors") == Path("vectors")
