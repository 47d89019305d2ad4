import gzip
import pickle
import string

import numpy as np
import pytest
import torch
from gensim.models import FastText, KeyedVectors
from gensim.models.fasttext import save_facebook_model

from cite.errors import CiteError
from cite.features import TEXT_ENCODERS, Corpus, word_vectors

WORDS = "red green blue man woman dog cat hat shirt left right above one two tall small".split()  # noqa: SIM905
PHRASES = [f"{first} {second}" for first in WORDS[:8] for second in WORDS[8:]]
CORPUS = Corpus(PHRASES, PHRASES)


def fitted(**settings):
    encoder = TEXT_ENCODERS.build({"name": "hglmm", **settings})
    state = encoder.fit(CORPUS)
    again = TEXT_ENCODERS.build(encoder.saved_settings())
    again.load_state(state)
    return again


@pytest.fixture
def vectors():
    keyed = KeyedVectors(6)
    entries = ["Dog", *WORDS, "New_York", "Zebra"]
    keyed.add_vectors(entries, np.random.default_rng(0).normal(size=(len(entries), 6)))
    return keyed


def test_stop_words_go_but_spatial_words_stay():
    encoder = TEXT_ENCODERS.build({"name": "hglmm"})
    assert (
        encoder.canonical("The  ONE above a Man's hat, between them")
        == "one above man hat between them"
    )
    assert encoder.canonical("This") == "this"


def test_unknown_words_add_nothing_and_alone_give_zeros():
    encoder = fitted(vectors="captions", caption_dimensions=8)
    known, mixed, unknown, blank = encoder.encode_phrases(["red hat", "red xyzzy hat", "xyzzy", ""])
    torch.testing.assert_close(known, mixed)
    assert known.any() and not unknown.any() and not blank.any()
    assert not encoder.encode_phrases(["xyzzy"]).any()
    assert encoder.unknown_words("red xyzzy hat") == ["xyzzy"]


@pytest.mark.parametrize("form", ["text", "binary", "glove", "gzip"])
def test_word2vec_files(vectors, tmp_path, form):
    path = tmp_path / "vectors"
    vectors.save_word2vec_format(
        str(path), binary=form in ("binary", "gzip"), write_header=form != "glove"
    )
    if form == "gzip":
        path = tmp_path / "vectors.gz"
        path.write_bytes(gzip.compress((tmp_path / "vectors").read_bytes()))
    words, table = word_vectors.read_file(path, 1000, [])
    assert sorted(words) == sorted([*WORDS, "zebra"])
    np.testing.assert_allclose(table[words.index("dog")], vectors["dog"], atol=1e-5)
    assert len(word_vectors.read_file(path, 5, [])[0]) == 5


def test_fasttext_spells_training_words(tmp_path):
    model = FastText([WORDS], vector_size=6, min_count=1, bucket=100)
    save_facebook_model(model, str(tmp_path / "model.bin"))
    words, table = word_vectors.read_file(tmp_path / "model.bin", 1000, ["shirts"])
    np.testing.assert_allclose(table[words.index("shirts")], model.wv["shirts"], atol=1e-6)


def test_a_gensim_name_is_downloaded_and_not_needed_afterwards(vectors, tmp_path, monkeypatch):
    path = tmp_path / "download"
    vectors.save_word2vec_format(str(path), binary=True)
    monkeypatch.setattr(
        "gensim.downloader.load", lambda name, return_path: return_path and str(path)
    )
    encoder = fitted(vectors="word2vec-google-news-300")
    path.unlink()
    assert encoder.encode_phrases(["zebra"]).any() and encoder.identity()
    assert not any("word vectors" in line for line in encoder.departures())


def test_pickles_and_other_files_are_refused(tmp_path):
    (tmp_path / "model.kv").write_bytes(pickle.dumps({}))
    (tmp_path / "notes.txt").write_text("these are not vectors\nat all\n")
    for name, message in {
        "model.kv": "pickle",
        "notes.txt": "not a word2vec",
        "absent.vec": "no such file",
    }.items():
        with pytest.raises(CiteError, match=message):
            fitted(vectors=str(tmp_path / name))


def test_a_hub_encoder_spells_new_words(tmp_path):
    from transformers import BertConfig, BertModel, BertTokenizer

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.ascii_lowercase, "##s"]
    BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}).save_pretrained(tmp_path)
    config = BertConfig(
        vocab_size=len(pieces),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    BertModel(config).save_pretrained(tmp_path)
    encoder = fitted(model=str(tmp_path))
    assert encoder.unknown_words("hats шапка") == ["шапка"]
    assert encoder.encode_phrases(["hats"]).any()
