"""Cut an English phrase into the names of things, and the words that place and relate them.

It needs only the standard library. Saved weights are indexed by the order of ROLES, and were
trained on these rules, so a change to either needs a new model format.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

# Words that show nothing by themselves. Those of one row share an embedding.
ROLES = [
    row.split()
    for row in """a an any some another each every all
    the this these those
    his her its their my your our 's
    it him them he she they itself
    us me you i we viewer
    picture photo image pic frame photograph camera
    that which who whose whom while where as
    is are was were be been being has have having am
    and or but &
    , . ; : ( ) ! ?
    of
    in inside within into
    on onto upon atop
    at
    to toward towards
    from
    with w
    by beside besides near next alongside against close adjacent
    for about like
    between among amid
    through across along around past outside out off away
    up
    down
    above over
    under below beneath underneath
    behind
    not no non n't never except neither nor
    without
    left leftmost lefthand leftish lft elft lef
    right rightmost righthand rightish rt rigth rght rite righ
    top topmost upper uppermost highest higher
    bottom bottommost lower lowest botton
    middle center centre central mid centered
    front foreground frontmost forefront ahead
    back background rear backmost distance distant
    nearest closest closer nearer
    farthest furthest farther further
    most far very extreme
    side edge end
    corner
    row
    first 1st
    second 2nd
    third 3rd
    fourth 4th
    fifth 5th
    last
    largest biggest larger bigger
    smallest smaller tiniest littlest
    tallest taller
    shortest shorter
    one ones
    two both
    three
    four five six seven eight nine ten several many
    find locate show select detect highlight identify
    please would could want need
    wearing wears wear dressed
    partial partially partly barely cutoff""".splitlines()
]
GAP, WORD, NAME = range(3)  # the other roles: between phrases; a word to look for; a whole name
ROLE = {word: number for number, row in enumerate(ROLES, start=NAME + 1) for word in row}
ROLE_COUNT = NAME + 1 + len(ROLES)
LAST_ORDER = 5
SIDES = {ROLE["left"]: "right", ROLE["right"]: "left"}  # and their opposites

# Common verbs, which end a name. Any other verb stays in it, and the detector bears that.
VERBS = frozenset(
    """bending carries carrying catching covered covering crouching cutting doing drinking
    driving eating eats faces facing feeding filled flying getting going grazing hanging
    hangs held hitting hold holding holds jumping jumps kicking kneeling laying lays leaning
    leans located looking looks lying making parked performing placed playing plays pointing
    posing pulling pushing reaching reading resting rides riding running runs seated showing
    sit sits sitting skateboarding skiing sleeping smiling squatting stand standing stands
    surfing swinging taking talking talks throwing touching trying using waiting walking
    walks watching working""".split()  # noqa: SIM905
)
COLOURS = ["red", "green", "blue", "yellow", "orange", "purple", "pink", "white", "black", "brown"]
COLOURS += ["gray"]
COLOUR = {word: number for number, word in enumerate(COLOURS)} | {"grey": len(COLOURS) - 1}
SHADES = {*COLOUR, "tan", "silver", "gold", "beige"}
NAME_WORDS = 7  # words; a detector reads about twice as many tokens
UNNAMED = "object"  # what "second from the left" is about

LETTERS = r"[^\s!-/:-@\[-`{-~\u2013\u2014\u201c\u201d\u2026]+"
PIECE = re.compile(rf"n't|'s\b|{LETTERS}?(?=n't)|{LETTERS}(?:-{LETTERS})*|[,.;:()!?&]")
SPACED = re.compile(r" (') ([st])\b| (-) ")  # as some data sets write "man's" and "t-shirt"
COMPOUND = re.compile(r"\b(left|right)-|-(left|right|most)\b")
NEGATED = re.compile(r"\bnon[- ](\w+) (\w+)")


class Token(NamedTuple):
    role: int
    text: str  # what the detector is asked, if anything
    order: int  # of the name that it belongs to or precedes. The subject's is usually 0.
    denied: bool = False  # after "not" or "without"

    @property
    def prompt(self) -> tuple[str, bool]:
        return self.text, self.role == NAME

    @property
    def numbers(self) -> tuple[int, int, int, int]:
        return self.role, self.order, -1 if self.denied else 1, COLOUR.get(self.text, -1)


REACH = 2  # a network's layer sees so many tokens on each side
GAPS = [Token(GAP, "", 0)] * REACH  # after a phrase


def spellings(prompt: tuple[str, bool]) -> tuple[str, str]:
    """The two texts whose embeddings are averaged.

    OWL-ViT tells better whether a thing is there if its name has an article, and where it is if
    the name has none.
    """
    text, is_name = prompt
    return text, with_article(text) if is_name else text


def with_article(name: str) -> str:
    return f"{'an' if name.startswith(tuple('aeiou')) else 'a'} {name}"


@lru_cache(maxsize=1 << 16)
def read(phrase: str) -> tuple[Token, ...]:
    """A token for each word of a lower-case phrase, and one after each name of several words."""
    text = COMPOUND.sub(r"\1 \2", SPACED.sub(r"\1\2\3", phrase))
    words = PIECE.findall(NEGATED.sub(r"\2 that is not \1", text))
    tokens: list[Token] = []
    name: list[str] = []
    order, denied = 0, False
    for word, role, continues in [*_classified(words), ("", GAP, False)]:
        if name and (not continues or len(name) == NAME_WORDS):
            if len(name) == 1:
                last = max(at for at, token in enumerate(tokens) if token.text)
                tokens[last] = tokens[last]._replace(role=NAME)
            else:
                tokens.append(Token(NAME, " ".join(name), order, denied))
            name, order = [], min(order + 1, LAST_ORDER)
            denied &= word in ("or", "nor")
        if role in (ROLE[","], ROLE["find"]) or word == "but":
            denied &= continues
        if role == ROLE["find"]:  # all that came before only led up to the request
            tokens, order = [token._replace(order=LAST_ORDER) for token in tokens], 0
        if word:
            tokens.append(Token(role, word if role == WORD else "", order, denied))
        denied |= role in (ROLE["not"], ROLE["without"]) and order > 0
        if continues and word != "," and (name or role == WORD):
            name.append(word)
    if all(token.role != NAME for token in tokens):
        fillers = ROLE["a"], ROLE["the"], ROLE["his"], ROLE[","]
        bare = [word for word in words if ROLE.get(word) not in fillers]
        tokens.append(Token(NAME, UNNAMED if bare[1:] else "".join(bare) or phrase, 0))
    return tuple(tokens)


def _classified(words: list[str]) -> Iterator[tuple[str, int, bool]]:
    """Each word, its role, and whether it is part of a name."""
    padded = ["", "", *words, ""]
    in_name = has_named = is_addressed = False
    for at, word in enumerate(words):
        earlier, before, _, after = padded[at : at + 4]
        role = ROLE.get(word, WORD)
        leads_on = bool(after) and after not in ROLE and after not in VERBS
        if role == ROLE["picture"] and after == "of" and at < 5 and has_named == in_name:
            role = ROLE["find"]  # "a blurry photo of"
        elif role == ROLE["picture"]:  # "in the picture" names nothing, and "a picture" does
            link = earlier if before in ("the", "this") else before
            is_frame = link in ("in", "of", "to", "at", "from", "off", "facing", "nearest")
            role = role if is_frame and not leads_on else WORD
        elif role == ROLE["find"] and (in_name or (has_named and not is_addressed)):
            role = WORD
        elif (before, word) == ("looking", "for") and not has_named:
            role = ROLE["find"]
        elif (word, after) == ("can", "you"):
            role = ROLE["please"]
        elif word == "hand" and before in ("left", "right") and after in ("side", "corner"):
            role = ROLE["side"]
        elif role in SIDES and ROLE.get(before) == ROLE["his"] and leads_on:
            role = WORD  # "her left hand" is not on the photo's left
        elif word == "one" and not has_named and not leads_on and after != "of":
            word, role = UNNAMED, WORD
        elif word == "top" and in_name and after not in ("left", "right", "of", "center", "row"):
            role = WORD  # "a tank top"
        if role == WORD:
            in_name = word not in VERBS
        elif word in (",", "and") and before in SHADES:  # "a red, white and blue kite"
            in_name = in_name and (leads_on or after == "and")
        else:
            joins = word == "of" or (
                word == "and" and (before == "," or ROLE.get(earlier) or at < 2)
            )
            in_name = in_name and leads_on and bool(joins)
        has_named |= in_name
        is_addressed |= role in (ROLE["us"], ROLE["please"]) or word in (",", ".", ":")
        yield word, role, in_name


def names_in(phrase: str) -> list[str]:
    """The likely subject first."""
    found = (token for token in read(phrase) if token.role == NAME)
    return [token.text for token in sorted(found, key=lambda token: token.order)]


def noun_of(phrase: str) -> str:
    """The last word of its likely subject."""
    return names_in(phrase.lower())[0].rpartition(" ")[2]


def plain_name(phrase: str) -> str:
    """The phrase's one name, if it says nothing else."""
    first, *others = names_in(phrase)
    fillers = WORD, NAME, ROLE["a"], ROLE["the"], ROLE["of"], ROLE["and"], ROLE[","], ROLE["find"]
    is_plain = all(token.role in fillers and token.text in f" {first}" for token in read(phrase))
    return first if is_plain and not others else ""


def mirrored(text: str) -> str:
    """What the text would say of the photo's mirror image."""
    return re.sub(r"\w+", lambda word: SIDES.get(ROLE.get(word[0].lower(), GAP), word[0]), text)
