"""Word vectors: from a file or gensim's downloads, from the captions, or from a hub encoder."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cite.errors import CiteError, reason
from cite.features.hub import load_pretrained
from cite.words import normalise, split_words

FASTTEXT_MAGIC = struct.pack("<i", 793712314)
PICKLE_MAGIC = b"\x80"

Vocabulary = tuple[list[str], Tensor]


def train_on_sentences(sentences: Sequence[str], dimensions: int, seed: int) -> Vocabulary:
    from gensim.models import Word2Vec

    # One worker, since several do not repeat their result.
    vectors = Word2Vec(
        [split_words(sentence) for sentence in sentences],
        vector_size=dimensions,
        sg=1,
        min_count=1,
        epochs=15,
        workers=1,
        seed=seed,
    ).wv
    return list(vectors.index_to_key), torch.from_numpy(vectors.vectors)


def locate(source: str) -> Path:
    """A file's path, or the download behind a gensim name such as word2vec-google-news-300."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.name != source or "." in source:
        raise CiteError(f"text.vectors={source}: there is no such file.")
    from gensim import downloader

    try:
        # Asking for the path also keeps gensim from running the loader that comes with a download.
        return Path(downloader.load(source, return_path=True))
    except (OSError, ValueError) as error:
        raise CiteError(
            f"text.vectors={source} is no file, and gensim cannot download it: {reason(error)}"
        ) from error


def read_file(path: Path, limit: int, wanted: Sequence[str]) -> Vocabulary:
    """The first `limit` entries of a word2vec, GloVe or fastText file, in lower case.

    A fastText model also builds vectors for the `wanted` words from their letters.
    """
    try:
        vectors = _load(path, limit)
    except (OSError, ValueError, EOFError, TypeError, NotImplementedError) as error:
        raise CiteError(f"{path} is not a word2vec or fastText file: {reason(error)}") from error
    entries: dict[str, str] = {}
    for entry in vectors.index_to_key[:limit]:
        # Files list frequent entries first; a lower-case one wins over "Apple".
        word = normalise(entry or "")
        if split_words(word) == [word] and (word not in entries or entry == word):
            entries[word] = entry
    entries |= {word: word for word in wanted if word not in entries and word in vectors}
    if not entries:
        raise CiteError(f"{path} holds no words.")
    return list(entries), torch.from_numpy(vectors[list(entries.values())])


def _load(path: Path, limit: int) -> Any:
    from gensim.models import KeyedVectors
    from gensim.models.fasttext import load_facebook_vectors
    from gensim.utils import open as open_maybe_compressed

    with open_maybe_compressed(str(path), "rb") as file:
        first, second = file.readline(1 << 16), file.readline(1 << 16)
    if first.startswith(FASTTEXT_MAGIC):
        return load_facebook_vectors(str(path))
    if first.startswith(PICKLE_MAGIC):
        raise CiteError(f"{path} is a pickle, which can run code. Use save_word2vec_format.")
    has_header = len(first.split()) == 2
    try:
        binary = has_header and len(np.array(second.split()[1:], float)) != int(first.split()[1])
    except ValueError:
        binary = True
    return KeyedVectors.load_word2vec_format(
        str(path), binary=binary, no_header=not has_header, limit=limit, unicode_errors="replace"
    )


class HubWords:
    """A sentence encoder, run on one word at a time. It has a vector for any word it can spell."""

    MAX_PIECES = 16

    def __init__(self, folder: Path) -> None:
        from transformers import AutoModel, AutoTokenizer

        self.tokenizer = load_pretrained(AutoTokenizer, folder)
        self.model = load_pretrained(AutoModel, folder, use_safetensors=True).float().eval()

    def common_words(self, limit: int) -> list[str]:
        """Whole words of the tokenizer's own vocabulary, which lists frequent ones first."""
        pieces = self.tokenizer.convert_ids_to_tokens(list(range(self.tokenizer.vocab_size)))
        return [p for p in pieces if p and p.isascii() and p.isalpha() and p.islower()][:limit]

    def can_spell(self, word: str) -> bool:
        return any(piece != self.tokenizer.unk_token for piece in self.tokenizer.tokenize(word))

    @torch.no_grad()
    def encode(self, words: Sequence[str]) -> Tensor:
        vectors = []
        for start in range(0, len(words), 512):
            tokens = self.tokenizer(
                list(words[start : start + 512]),
                padding=True,
                truncation=True,
                max_length=self.MAX_PIECES,
                return_tensors="pt",
            )
            mask = tokens["attention_mask"][..., None]
            vectors.append((self.model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
        return torch.cat(vectors)
