"""The classes that a model was trained on, and which of them a phrase names."""

from collections.abc import Sequence

from cite.features import FeatureSource, Phrases
from cite.pipeline.phrase_store import PhraseStore
from cite.reading import names_in
from cite.wordings import Match, Wordings


class Vocabulary:
    def __init__(self, names: Sequence[str], source: FeatureSource, expressions: bool) -> None:
        self.wordings = Wordings(names, expressions)
        self.texts = list(map(source.canonical, names))
        self.phrases = PhraseStore(source).encode(self.texts)

    def match(self, texts: Sequence[str], phrases: Phrases) -> list[Match | None]:
        cosines = phrases.embeddings.float() @ self.phrases.embeddings.float().T
        return [
            self.wordings.match(text, names_in(text)[0], row)
            for text, row in zip(texts, cosines.tolist(), strict=True)
        ]
