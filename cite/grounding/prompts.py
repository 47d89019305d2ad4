"""Answer phrases and examples on encoded photos."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cite.errors import CiteError
from cite.grounding.examples import Example, encode_example
from cite.grounding.questions import PHRASES_AT_ONCE, Prompt, Question
from cite.grounding.results import Hit, hits_of
from cite.grounding.routing import Grounded, Reader, detail_for, detect_queries, readers
from cite.grounding.saved import Model
from cite.model import Queries
from cite.phrases import Phrases
from cite.pipeline.batches import asking, build_queries
from cite.pipeline.phrase_store import PhraseStore, RecentPhrases
from cite.regions import Regions, two_bytes
from cite.tiles import Detail
from cite.wordings import unreadable
from cite.words import locate_phrases, split_words

log = logging.getLogger(__name__)

type Asked = Sequence[tuple[Regions, Question]]
type ByPrompt = list[list[Hit]]


class Round(NamedTuple):
    """Prompts that one call of a model takes."""

    model: Model
    queries: Queries
    places: list[tuple[int, int]]  # each query's photo, and its prompt there
    names: list[str]


class Prompter:
    """It remembers the features of recent prompts."""

    def __init__(self, model: Model) -> None:
        self.model = model
        # Classes are told by whole phrases, which a network that reads words has no use for.
        self.phrases = (not model.config.classes and model.words) or RecentPhrases(model.source)
        self.examples: WeakKeyDictionary[Example, Phrases] = WeakKeyDictionary()

    def readers(self, prompts: Sequence[Prompt], detecting: bool) -> list[Reader]:
        texts = [self.model.source.canonical(p) for p in prompts if isinstance(p, str)]
        found = iter(readers(self.model, texts, self.phrases.features, detecting))
        return [next(found) if isinstance(p, str) else self._reader_of(p) for p in prompts]

    def refusals(self, prompts: Sequence[Prompt]) -> dict[str, str]:
        """The reason for each phrase in a script that the model cannot read."""
        scripts = self.model.general.config.scripts
        texts = (prompt for prompt in prompts if isinstance(prompt, str))
        reasons = {text: why for text in texts if (why := unreadable(text, scripts))}
        found = self.readers(list(reasons), detecting=False)
        return {
            text: reasons[text] for text, by in zip(reasons, found, strict=True) if not by.match
        }

    def check(self, prompts: Sequence[Prompt], detecting: bool) -> None:
        """No word is passed over in silence."""
        for reason in self.refusals(prompts).values():
            raise CiteError(reason)
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        for text, (model, match) in zip(texts, self.readers(texts, detecting), strict=True):
            if unread := not match and model.unread_words(model.source.canonical(text), detecting):
                log.warning(f"This model cannot read {' '.join(unread)[:200]!r} in {text[:60]!r}.")

    def check_captions(self, questions: Sequence[Question]) -> None:
        """No caption is passed over in silence either."""
        captioned = {
            (p, one.caption): None for one in questions for p in one.phrases if one.caption
        }
        if captioned and not self.model.reads_captions:
            log.warning("This model does not use captions; each phrase is answered alone.")
            return
        for phrase, caption in (pair for pair in captioned if isinstance(pair[0], str)):
            if locate_phrases([split_words(phrase)], split_words(caption)) == [None]:
                log.warning(f"{phrase!r} is not in the caption, so it is answered alone.")

    def _reader_of(self, example: Example) -> Reader:
        self._features_of(example)
        return Reader(self.model.by_crop if example.box is None else self.model.by_example)

    def _features_of(self, example: Example) -> Phrases:
        if example not in self.examples:
            self.examples[example] = encode_example(self.model.source, example).map(two_bytes)
        return self.examples[example]

    def detail(self, prompts: Sequence[Prompt], detecting: bool) -> Detail:
        """What the prompts' models take from a photo."""
        return detail_for(self.readers(prompts, detecting), detecting)

    def ground(
        self, asked: Asked, top: int = 1, store: PhraseStore | None = None
    ) -> list[ByPrompt]:
        found: list[ByPrompt] = [[[] for _ in question.phrases] for _, question in asked]
        for model, queries, places, names in self._rounds(asked, store or self.phrases):
            answers = Grounded.of(model, queries).answers(top, distinct=True, captions=True)
            for (photo, prompt), hits in zip(places, hits_of(names, answers), strict=True):
                found[photo][prompt] = hits
        return found

    def detect(self, photo: Regions, prompts: list[Prompt], threshold: float | None) -> ByPrompt:
        found: ByPrompt = [[] for _ in prompts]
        for model, queries, places, names in self._rounds(
            [(photo, Question(prompts))], self.phrases
        ):
            detected = detect_queries(model, queries, threshold)
            for query, box, _, score, confident in zip(
                *(v.tolist() for v in detected), strict=True
            ):
                hits = found[places[query][1]]
                presence = (hits[0].presence, hits[0].present) if hits else (score, confident)
                hits.append(Hit(names[query], tuple(box), score, *presence))
        return found

    def _rounds(self, asked: Asked, store: PhraseStore) -> Iterator[Round]:
        """Words, boxes and crops apart, and long questions in parts."""
        longest = max((len(question.phrases) for _, question in asked), default=0)
        for start in range(0, longest, PHRASES_AT_ONCE):
            prompts = {
                (photo, place): question.phrases[place]
                for photo, (_, question) in enumerate(asked)
                for place in range(start, min(start + PHRASES_AT_ONCE, len(question.phrases)))
            }
            texts = {place: p for place, p in prompts.items() if isinstance(p, str)}
            if texts:
                yield Round(self.model, _queries(asked, texts, store), [*texts], [*texts.values()])
            shown = {place: p for place, p in prompts.items() if place not in texts}
            for is_crop in (False, True):
                if examples := {at: p for at, p in shown.items() if (p.box is None) == is_crop}:
                    yield self._round_of(examples, asked)

    def _round_of(self, examples: dict[tuple[int, int], Example], asked: Asked) -> Round:
        given = list(examples.values())
        keys = {place: str(number) for number, place in enumerate(examples)}
        features = Phrases.concatenate(list(map(self._features_of, given)))
        held = PhraseStore(self.model.source)
        held.hold(keys.values(), lambda chunk: features[list(map(int, chunk))])
        model = self._reader_of(given[0]).model
        return Round(model, _queries(asked, keys, held), [*keys], list(map(str, given)))


def _queries(asked: Asked, texts: dict[tuple[int, int], str], store: PhraseStore) -> Queries:
    by_photo: dict[int, list[str]] = {}
    for (photo, _), text in texts.items():
        by_photo.setdefault(photo, []).append(text)
    samples = [asking(own, asked[photo][1].caption) for photo, own in by_photo.items()]
    return build_queries([asked[photo][0] for photo in by_photo], samples, store)
