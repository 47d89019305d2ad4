"""The classes that a model was trained on, and which of them a phrase names."""

from collections.abc import Sequence

from cite.features import FeatureSource, Phrases
from cite.pipeline.phrase_store import PhraseStore
from cite.selecting import Selector, match_class
from cite.wordings import Match, Wordings


class Vocabulary:
    def __init__(
        self, names: Sequence[str], source: FeatureSource, expressions: bool, selects: bool
    ) -> None:
        """What a phrase says of a class is read by the network, or else it `selects` by rule."""
        self.wordings = Wordings(names, expressions)
        self.selector = Selector(names) if selects else None
        self.texts = list(map(source.canonical, names))
        self.phrases = PhraseStore(source).encode(self.texts)

    def match(self, texts: Sequence[str], phrases: Phrases) -> list[Match | None]:
        cosines = phrases.embeddings.float() @ self.phrases.embeddings.float().T
        return [
            match_class(self.wordings, self.selector, text, row)
            for text, row in zip(texts, cosines.tolist(), strict=True)
        ]
