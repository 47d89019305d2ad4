import string
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from cite.errors import CiteError
from cite.features import TEXT_ENCODERS, Corpus, gensim_calls, word_vectors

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
def vector_file(tmp_path, monkeypatch):
    """What gensim would read. test_gensim.py tests those calls themselves."""
    entries = ["Dog", *WORDS, "New_York", "Zebra"]
    table = np.random.default_rng(0).normal(size=(len(entries), 6))
    (tmp_path / "vectors").touch()
    monkeypatch.setitem(sys.modules, "gensim", object())
    monkeypatch.setattr(gensim_calls, "read", lambda *_: (entries, table))
    monkeypatch.setattr(gensim_calls, "download", lambda _: tmp_path / "vectors")
    return tmp_path / "vectors", dict(zip(entries, table, strict=True))


def test_stop_words_go_but_spatial_words_stay():
    encoder = TEXT_ENCODERS.build({"name": "hglmm"})
    assert (
        encoder.canonical("The  ONE above a Man's hat, between them")
        == "one above man hat between them"
    )
    assert encoder.canonical("This") == "this"


def test_unknown_words_add_nothing_and_alone_give_zeros():
    encoder = fitted(vectors="contexts", caption_dimensions=8)
    known, mixed, unknown, blank = encoder.encode_phrases(["red hat", "red xyzzy hat", "xyzzy", ""])
    torch.testing.assert_close(known, mixed)
    assert known.any() and not unknown.any() and not blank.any()
    assert not encoder.encode_phrases(["xyzzy"]).any()
    assert encoder.unknown_words("red xyzzy hat") == ["xyzzy"]


def test_words_in_like_contexts_get_like_but_distinct_vectors():
    sentences = [f"a {colour} hat" for colour in ("red", "blue")]
    sentences += [f"the {pet} runs fast" for pet in ("dog", "cat")]
    words, vectors = word_vectors.count_contexts(sentences * 5, 300, 0)
    red, blue, dog = F.normalize(vectors)[[words.index(word) for word in ("red", "blue", "dog")]]
    assert red @ dog + 0.05 < red @ blue < 0.99
    assert torch.equal(word_vectors.count_contexts(sentences * 5, 300, 0)[1], vectors)


def test_a_file_gives_single_words_in_lower_case(vector_file):
    path, vectors = vector_file
    words, table = word_vectors.read_file(path, 1000, [])
    assert sorted(words) == sorted([*WORDS, "zebra"])
    np.testing.assert_array_equal(table[words.index("dog")], vectors["dog"])


def test_a_fitted_encoder_needs_neither_gensim_nor_its_download(vector_file, monkeypatch):
    encoder = fitted(vectors="word2vec-google-news-300")
    vector_file[0].unlink()
    monkeypatch.setitem(sys.modules, "gensim", None)
    assert encoder.encode_phrases(["zebra"]).any() and encoder.identity()
    assert not any("word vectors" in line for line in encoder.departures())


@pytest.mark.parametrize("vectors", ["captions", "word2vec-google-news-300", __file__])
def test_a_setting_that_needs_gensim_says_how_to_install_it(vectors, monkeypatch):
    monkeypatch.setitem(sys.modules, "gensim", None)
    with pytest.raises(CiteError, match=r'pip install ".\[gensim\]"'):
        fitted(vectors=vectors)


def test_a_missing_vector_file_is_named():
    with pytest.raises(CiteError, match="no such file"):
        fitted(vectors="absent.vec")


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
