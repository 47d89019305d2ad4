"""Score the default decomposer on Flickr30K Entities, after fitting it again if asked.

python benchmarks/tagger.py ROOT [--fit]
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from torch.nn import functional as F

from cite.datasets.files import numbered_lines, read_photo_list
from cite.datasets.flickr30k import MENTION
from cite.matching import tagger
from cite.storage import write_tensors
from cite.words import normalise, split_words


def sentences(root, split):
    for photo in read_photo_list(root / f"{split}.txt"):
        yield from (line for _, line in numbered_lines(root / "Sentences" / f"{photo}.txt"))


def tagged(line):
    """Tokens and their tags. Phrases that name nothing visible count as outside."""
    tokens, tags = [], []
    pieces = MENTION.split(line)  # text, then chain, types, words and text for each phrase
    for at, piece in enumerate(pieces):
        if at % 4 in (0, 3) and (words := tagger.TOKEN.findall(normalise(piece))):
            is_entity = at % 4 == 3 and pieces[at - 1] != "notvisual"
            first, rest = (tagger.FIRST, tagger.INSIDE) if is_entity else (tagger.OUTSIDE,) * 2
            tokens += words
            tags += [first] + [rest] * (len(words) - 1)
    return tokens, tags


def fit(root):
    torch.manual_seed(0)
    examples = [tagged(line) for line in sentences(root, "train")]
    cues = torch.cat([torch.tensor(tagger.token_features(tokens)) for tokens, _ in examples])
    tags = torch.tensor([tag for _, tags in examples for tag in tags])
    weights = torch.zeros(tagger.BUCKETS, 3, requires_grad=True)
    optimiser = torch.optim.Adagrad([weights], 0.15)
    for _ in range(3):
        for rows in torch.randperm(len(tags)).split(4096):
            optimiser.zero_grad()
            logits = weights.index_select(0, cues[rows].flatten()).view(len(rows), -1, 3).sum(1)
            F.cross_entropy(logits, tags[rows]).backward()
            optimiser.step()
    write_tensors(tagger.WEIGHTS, {"weights": weights.half()})


def f1(root, split):
    """Against every annotated phrase, word for word but for articles."""

    def bag(phrases):
        return Counter(
            tuple(word for word in split_words(phrase) if word not in ("a", "an", "the"))
            for phrase in phrases
        )

    decomposer, shared, total = tagger.Tagger(), 0, 0
    for line in sentences(root, split):
        parts = decomposer.decompose(MENTION.sub(r"\g<words>", line))
        found = bag(entity.phrase for entity in parts.entities)
        annotated = bag(mention["words"] for mention in MENTION.finditer(line))
        shared += (found & annotated).total()
        total += found.total() + annotated.total()
    return 2 * shared / total


if __name__ == "__main__":
    root = Path(sys.argv[1])
    if "--fit" in sys.argv:
        fit(root)
    print(f"F1 on val {f1(root, 'val'):.3f}, on test {f1(root, 'test'):.3f} (target 0.85)")
