"""Word vectors: from a hub encoder, from the training captions, or from a file."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cite.errors import CiteError, import_extra, reason
from cite.features import gensim_calls
from cite.features.hub import load_network, load_pretrained
from cite.words import normalise, split_words

WINDOW = 5  # words on each side that count as a word's context
CONTEXT_POWER = 0.75  # keeps rare contexts from dominating

type Vocabulary = tuple[list[str], Tensor]


def count_contexts(sentences: Sequence[str], dimensions: int, seed: int) -> Vocabulary:
    """An SVD of each word's positive mutual information with its neighbours (Levy and Goldberg)."""
    from scipy import sparse
    from sklearn.utils.extmath import randomized_svd

    split = [split_words(sentence) for sentence in sentences]
    words = [word for word, _ in Counter(word for row in split for word in row).most_common()]
    if not words:
        return [], torch.empty(0, dimensions)
    rows = {word: row for row, word in enumerate(words)}
    ids = np.array([rows[word] for row in split for word in row])
    sentence_of = np.repeat(np.arange(len(split)), [len(row) for row in split])
    # A word is its own context too, or "left" and "right" could get one vector.
    counts = sparse.diags_array(np.bincount(ids).astype(float), format="csr")
    for gap in range(1, WINDOW + 1):
        near = sentence_of[:-gap] == sentence_of[gap:]
        pairs = ids[:-gap][near], ids[gap:][near]
        found = sparse.coo_array((np.full(near.sum(), 1 / gap), pairs), counts.shape)
        counts = counts + found + found.T
    totals, table = counts.sum(1), counts.tocoo()
    contexts = totals**CONTEXT_POWER / (totals**CONTEXT_POWER).sum()
    table.data = np.log(table.data / totals[table.row] / contexts[table.col]).clip(0)
    axes, strengths, _ = randomized_svd(table.tocsr(), dimensions, random_state=seed)
    # Mixed at random: of a small vocabulary ICA keeps few axes, and could drop just the one
    # that tells two opposites apart.
    mixing = np.random.default_rng(seed).normal(size=(len(strengths), dimensions))
    return words, torch.from_numpy(axes * np.sqrt(strengths) @ mixing).float()


def train_word2vec(sentences: Sequence[str], dimensions: int, seed: int) -> Vocabulary:
    _require_gensim("captions")
    words, vectors = gensim_calls.train(list(map(split_words, sentences)), dimensions, seed)
    return words, torch.from_numpy(vectors)


def locate(source: str) -> Path:
    """A file's path, or the download behind a gensim name such as word2vec-google-news-300."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.name != source or "." in source:
        raise CiteError(f"text.vectors={source}: there is no such file.")
    _require_gensim(source)
    try:
        return gensim_calls.download(source)
    except (OSError, ValueError) as error:
        raise CiteError(
            f"text.vectors={source} is no file, and gensim cannot download it: {reason(error)}"
        ) from error


def read_file(path: Path, limit: int, wanted: Sequence[str]) -> Vocabulary:
    """The single words among the first `limit` entries, in lower case."""
    _require_gensim(path)
    try:
        entries, vectors = gensim_calls.read(path, limit, wanted)
    except (OSError, ValueError, EOFError, TypeError, NotImplementedError) as error:
        raise CiteError(f"{path} is not a word2vec or fastText file: {reason(error)}.") from error
    rows: dict[str, int] = {}
    for row, entry in enumerate(entries):
        # Files list frequent entries first; a lower-case one wins over "Apple".
        word = normalise(entry)
        if split_words(word) == [word] and (word not in rows or entry == word):
            rows[word] = row
    return list(rows), torch.from_numpy(vectors[list(rows.values())])


def _require_gensim(source: object) -> None:
    import_extra("gensim", f"text.vectors={source}, unlike hub and contexts,", "gensim")


class HubWords:
    """A sentence encoder, run on one word at a time. It has a vector for any word it can spell."""

    MAX_PIECES = 16

    def __init__(self, folder: Path) -> None:
        from transformers import AutoModel, AutoTokenizer

        self.tokenizer = load_pretrained(AutoTokenizer, folder)
        self.model = (
            load_network(AutoModel, folder, ("pooler.",), use_safetensors=True).float().eval()
        )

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
