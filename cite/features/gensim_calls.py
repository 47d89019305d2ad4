"""Every call into gensim. This file needs only NumPy, so it can be tested where gensim installs."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

FASTTEXT_MAGIC = struct.pack("<i", 793712314)
PICKLE_MAGIC = b"\x80"

Vectors = tuple[list[str], np.ndarray]


def train(sentences: Sequence[list[str]], dimensions: int, seed: int) -> Vectors:
    from gensim.models import Word2Vec

    # One worker, since several do not repeat their result.
    vectors = Word2Vec(
        sentences, vector_size=dimensions, sg=1, min_count=1, epochs=15, workers=1, seed=seed
    ).wv
    return list(vectors.index_to_key), vectors.vectors


def download(name: str) -> Path:
    from gensim import downloader

    # Asking for the path also keeps gensim from running the loader that comes with a download.
    return Path(downloader.load(name, return_path=True))


def read(path: Path, limit: int, wanted: Sequence[str]) -> Vectors:
    """The first `limit` entries of a word2vec, GloVe or fastText file.

    Those of the `wanted` words that a fastText model can build from their letters follow.
    """
    vectors = _load(path, limit)
    entries = dict.fromkeys(filter(None, vectors.index_to_key[:limit]))
    entries |= dict.fromkeys(word for word in wanted if word in vectors)
    if not entries:
        raise ValueError("it holds no words")
    return list(entries), vectors[list(entries)]


def _load(path: Path, limit: int) -> Any:
    from gensim.models import KeyedVectors
    from gensim.models.fasttext import load_facebook_vectors
    from gensim.utils import open as open_maybe_compressed

    with open_maybe_compressed(str(path), "rb") as file:
        first, second = file.readline(1 << 16), file.readline(1 << 16)
    if first.startswith(FASTTEXT_MAGIC):
        return load_facebook_vectors(str(path))
    if first.startswith(PICKLE_MAGIC):
        raise ValueError("it is a pickle, which can run code. Use save_word2vec_format")
    has_header = len(first.split()) == 2
    try:
        binary = has_header and len(np.array(second.split()[1:], float)) != int(first.split()[1])
    except ValueError:
        binary = True
    return KeyedVectors.load_word2vec_format(
        str(path), binary=binary, no_header=not has_header, limit=limit, unicode_errors="replace"
    )
