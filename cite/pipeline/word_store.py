"""For a network that reads words: the features of each word and name, and not of whole phrases."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.nn import functional as F

from cite.phrases import Phrases
from cite.pipeline.phrase_store import PhraseStore
from cite.reading import names_in, read, spellings


def prompts_in(phrases: Iterable[str]) -> list[tuple[str, bool]]:
    tokens = (token for text in phrases for token in read(text) if token.text)
    return list(dict.fromkeys(token.prompt for token in tokens))


def texts_to_encode(phrases: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(text for prompt in prompts_in(phrases) for text in spellings(prompt)))


class WordStore(PhraseStore):
    """Its `features` of a phrase are those of the phrase's subject."""

    def __init__(self, texts: PhraseStore) -> None:
        super().__init__(texts.source, texts.complete)
        self.texts = texts

    def features(self, canonical: Sequence[str]) -> Phrases:
        return self._prompts([(names_in(text)[0], True) for text in canonical])

    def fields(self, canonical: Sequence[str]) -> dict[str, Any]:
        prompts = prompts_in(canonical)
        rows = {prompt: row for row, prompt in enumerate(prompts)}
        features = self._prompts(prompts)
        subjects = features[[rows[names_in(text)[0], True] for text in canonical]]
        return {"phrases": subjects, "prompts": features, "prompt_rows": rows}

    def _prompts(self, prompts: Sequence[tuple[str, bool]]) -> Phrases:
        texts = [text for prompt in prompts for text in spellings(prompt)]
        return averaged(self.texts.features(texts))


def averaged(pairs: Phrases) -> Phrases:
    """Of rows 0 and 1, 2 and 3, and so on, as if the mean embedding had been encoded."""
    embeddings, keys = (
        rows.float().unflatten(0, (-1, 2)).mean(1) for rows in (pairs.embeddings, pairs.keys)
    )
    lengths = embeddings.norm(dim=1, keepdim=True)
    # A key's last value is a constant 1.
    return Phrases.of(embeddings / lengths, F.pad(keys[:, :-1] / lengths, (0, 1), value=1))
