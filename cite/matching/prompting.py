"""The paper's decomposer: a language model lists objects and relations, and then words them."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BaseModel, Field, StringConstraints

from cite.errors import CiteError, reason
from cite.matching.chat import Chat, Messages
from cite.matching.parts import Entity, Parts, Relation
from cite.pipeline.cache import Cache
from cite.registry import parse
from cite.storage import digest, write_json
from cite.words import normalise

ATTEMPTS = 3  # at a valid reply

Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class Thing(BaseModel):
    name: Words
    attributes: list[Words] = []


class Link(BaseModel):
    subject: Words
    relation: Words
    object: str | None = None


class Scene(BaseModel):
    objects: list[Thing] = Field(max_length=32)
    relations: list[Link] = Field(default=[], max_length=64)


class Wording(BaseModel):
    phrases: list[Words]


def _chat(instruction: str, *examples: tuple[object, object]) -> Messages:
    turns = [{"role": "system", "content": instruction}]
    for question, answer in examples:
        turns.append({"role": "user", "content": json.dumps(question)})
        turns.append({"role": "assistant", "content": json.dumps(answer)})
    return turns


_BAKER = [{"name": "baker", "attributes": ["old"]}, {"name": "tray", "attributes": []}]
_GOATS = [
    {"name": "goats", "attributes": ["two", "white"]},
    {"name": "wall", "attributes": ["stone"]},
    {"name": "barn", "attributes": []},
]
FIND_OBJECTS = _chat(
    "You are given a photo's caption as a JSON string. List each visible object that it names, "
    "with the attributes that it gives that object. Then list how the objects are related, "
    "using only names from your list. Add nothing that the caption does not say. "
    "Answer with JSON alone.",
    (
        "An old baker is carrying a tray.",
        {
            "objects": _BAKER,
            "relations": [{"subject": "baker", "relation": "carrying", "object": "tray"}],
        },
    ),
    (
        "Two white goats stand on a stone wall beside a barn",
        {
            "objects": _GOATS,
            "relations": [
                {"subject": "goats", "relation": "stand on", "object": "wall"},
                {"subject": "wall", "relation": "beside", "object": "barn"},
            ],
        },
    ),
)
WORD_PHRASES = _chat(
    "You are given a JSON list of objects. Write one short, natural phrase for each, in the same "
    "order, made of its attributes and its name. Answer with JSON alone.",
    (_GOATS, {"phrases": ["two white goats", "stone wall", "barn"]}),
    (_BAKER, {"phrases": ["old baker", "tray"]}),
)


class Prompted:
    """Only valid replies are cached, and they are checked again when they are read."""

    def __init__(self, chat: Chat, cache: Cache) -> None:
        self.chat = chat
        self.folder = cache.group("replies", chat.identity())

    def decompose(self, caption: str) -> Parts:
        scene, relations = self._ask(FIND_OBJECTS, caption, _read_scene)
        if not scene.objects:
            return Parts()

        def read_phrases(reply: object) -> list[str]:
            phrases = parse(Wording, reply).phrases
            if len(phrases) != len(scene.objects):
                raise CiteError(f"{len(phrases)} phrases for {len(scene.objects)} objects.")
            return phrases

        phrases = self._ask(WORD_PHRASES, scene.model_dump()["objects"], read_phrases)
        entities = (
            Entity(phrase, thing.name, tuple(thing.attributes))
            for phrase, thing in zip(phrases, scene.objects, strict=True)
        )
        return Parts(tuple(entities), relations)

    def _ask[Result](
        self, opening: Messages, question: object, read: Callable[[Any], Result]
    ) -> Result:
        asked = json.dumps(question, ensure_ascii=False)
        messages = [*opening, {"role": "user", "content": asked}]
        path = self.folder / f"{digest(messages)}.json"
        with suppress(OSError, ValueError, CiteError):
            return read(json.loads(path.read_bytes()))
        for _ in range(ATTEMPTS):
            text = self.chat.reply(messages)
            try:
                # Models like to put a sentence or a code fence around their JSON.
                reply, _ = json.JSONDecoder().raw_decode(text, max(0, text.find("{")))
                result = read(reply)
            except (ValueError, RecursionError, CiteError) as error:
                fault = reason(error)[:200]
                messages += [
                    {"role": "assistant", "content": text},
                    {"role": "user", "content": f"Not valid: {fault} Answer again for {asked}"},
                ]
            else:
                write_json(path, reply)
                return result
        raise CiteError(
            f"The language model gave no valid reply for {asked[:200]} in {ATTEMPTS} tries "
            f"(the last: {fault}). Use a larger model, or the default decomposer."
        )


def _read_scene(reply: object) -> tuple[Scene, tuple[Relation, ...]]:
    scene = parse(Scene, reply)
    names = [normalise(thing.name) for thing in scene.objects]
    relations = []
    for link in scene.relations:
        members = [normalise(name) for name in (link.subject, link.object) if name]
        if unknown := set(members) - set(names):
            raise CiteError(f"{min(unknown)!r} is in a relation, and not among the objects.")
        subject, *rest = map(names.index, members)
        relations.append(Relation(subject, link.relation, *rest))
    return scene, tuple(relations)
