import re
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import boxes

from cite.datasets import Phrase
from cite.layouts import placed
from cite.reading import NAME, ROLE, WORD, mirrored, names_in, plain_name, read
from cite.storage import digest
from cite.training.descriptions import by_colour, longer_phrases
from cite.training.expressions import generate
from cite.wordings import Wordings, families, separate_phrases, unreadable
from cite.words import normalise

NAMES = {
    "the cup on the table": ["cup", "table"],
    "second zebra from the right": ["zebra"],
    "a red, white and blue kite": ["red white and blue kite"],
    "a bottle of wine next to a tank top": ["bottle of wine", "tank top"],
    "man wearing a t - shirt in the photo": ["man", "t-shirt"],
    "the picture on the wall": ["picture", "wall"],
    "a blurry photo of a dog": ["dog", "blurry"],
    "from last year ' s trip , please find the blue ball": ["blue ball", "year", "trip"],
    "a dog show": ["dog show"],
    "woman with a pan in her left hand": ["woman", "pan", "left hand"],
    "the one left of the pole": ["object", "pole"],
    "top right": ["object"],
    "her back": ["back"],
    "🐶": ["🐶"],
}


@pytest.mark.parametrize(("phrase", "names"), NAMES.items())
def test_the_subject_comes_first(phrase, names):
    assert names_in(phrase) == names


def test_saved_models_get_the_tokens_that_they_were_trained_on():
    assert digest(ROLE, [read(phrase) for phrase in NAMES]) == "bc6e5d8714a843da6f60946ff37cb089"


@given(st.lists(st.sampled_from([*ROLE, "dog", "red", "holding", "hand", "zoë"]), min_size=1))
def test_every_word_has_a_token(words):
    words = [word for word in words if word not in ("non", "one")] or ["dog"]
    tokens = read(" ".join(words))
    assert len([token for token in tokens if token.role != NAME or " " not in token.text]) in (
        len(words),
        len(words) + 1,  # a phrase that names nothing gets a name
    )
    assert {token.text for token in tokens} >= set(words) - set(ROLE)


@given(st.text(min_size=1).map(normalise).filter(bool))
def test_any_text_has_a_subject(text):
    assert all(names_in(text)) and names_in(text)
    assert all(bool(token.text) == (token.role in (WORD, NAME)) for token in read(text))


@pytest.mark.parametrize(
    ("phrase", "denied"),
    [
        ("the ball that isn't red", ["red"]),
        ("the non-red ball", ["red"]),
        ("a man without a hat or a tie on a bench", ["hat", "tie"]),
        ("a no parking sign", []),
    ],
)
def test_a_denial_reaches_to_the_end_of_its_name(phrase, denied):
    assert [token.text for token in read(phrase) if token.denied and token.text] == denied


def test_plain_names_and_mirrors():
    assert [plain_name(text) for text in ("the red balls", "a bottle of wine")] == [
        "red balls",
        "bottle of wine",
    ]
    assert not any(map(plain_name, ("left ball", "dog sitting", "cup on a table")))
    assert (
        mirrored("Leftmost cleft, right of the bright one") == "right cleft, left of the bright one"
    )


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("red ball . blue ball .", ["red ball", "blue ball"]),
        ("chair . person . dog", ["chair", "person", "dog"]),
        ("a cat. a remote control.", ["a cat", "a remote control"]),
        ("Mr. Bean. player no. 5.", ["Mr. Bean", "player no. 5"]),
        *((text, [text]) for text in ("a St. Bernard.", "a 3.5 inch disk.", "a cat .", " . ")),
        ("The man on the left. He wears a hat.", ["The man on the left. He wears a hat."]),
    ],
)
def test_lists_are_separated_and_prose_is_not(text, phrases):
    assert separate_phrases(text) == phrases


def test_only_other_scripts_are_unreadable():
    assert not any(unreadable(text, ["LATIN"]) for text in ("café", "5 µm bead", "x²", "🐶"))
    assert "CJK" in unreadable("a 球", ["LATIN"]) and "GREEK" in unreadable("σκύλος", ["LATIN"])
    assert not unreadable("мяч", ["CYRILLIC"]) and not unreadable("мяч", None)


def test_a_family_is_named_by_its_noun():
    names = ["white-pawn", "black-pawn", "dog", "hot dog", "shim 4", "bolt 4"]
    assert families(names) == {"pawn": ["white-pawn", "black-pawn"]}
    assert Wordings(names, True).match("the leftmost pawn", "pawn", [0] * 6).described
    assert not Wordings(names).match("the leftmost pawn", "pawn", [0] * 6)


@given(st.lists(boxes(), min_size=2, max_size=5), boxes(), st.integers(0, 1000))
def test_generated_expressions_are_true(cats, sofa, seed):
    cats, (sofa,) = placed(cats, (24, 24)), placed([sofa], (24, 24))
    large = [cat for cat in cats if cat.area >= 0.15 * max(cat.area for cat in cats)]
    for text, (box, *more) in generate({"cat": cats, "sofa": [sofa]}, 8, Random(seed)):
        roles = {token.role for token in read(text)}
        said = {word for word in ROLE if ROLE[word] in roles}
        _, *others = names_in(text)
        if (
            more
            or re.search("^(?!.*cat.*sofa|.*one.*sofa).*sofa|possible", text)
            or said & {"top", "bottom", "front", "back"}
        ):
            continue
        assert box in cats
        for side, sign in (("left", 1), ("right", -1)):
            before = sum(sign * cat.x < sign * box.x for cat in large)
            if side in said and "sofa" in others:
                assert sign * box.x < sign * sofa.x, text
            elif side in said:
                ordinals = ["not" if "not" in said else "second", "third", "fourth", "fifth"]
                assert before == next((n for n, w in enumerate(ordinals, 1) if w in said), 0), text
        if "largest" in said and not said & {"second", "third", "fourth", "fifth"}:
            assert box.area == max(cat.area for cat in cats), text


def test_a_row_of_things_gets_each_kind_of_expression():
    row = placed([(x, 40, x + 10, 50) for x in (5, 30, 55, 80)], (100, 100))
    objects = {"pawn": row, "king": placed([(42, 38, 53, 52)], (100, 100))}
    made = [e for seed in range(300) for e in generate(objects, 6, Random(seed))]
    for words, wanted in {
        "leftmost pawn": row[:1],
        "second pawn from the right": row[2:3],
        "pawn right of the king": row[2:3],
        "two pawns on the left": row[:2],
    }.items():
        assert {tuple(e.boxes) for e in made if e.text.endswith(words)} == {tuple(wanted)}, words


def test_captions_give_longer_phrases_and_colours():
    caption = "A man in a red hat and a boy in a blue hat"
    man, red, boy, blue = ([(n, 0, n + 1, 1)] for n in range(4))
    phrases = [
        Phrase(text, own, [kind], caption)
        for text, own, kind in zip(
            ["A man", "a red hat", "a boy", "a blue hat"],
            [man, red, boy, blue],
            ["people", "clothing"] * 2,
            strict=True,
        )
    ]
    for seed in range(20):
        longer = longer_phrases(phrases, 9, Random(seed))
        assert sorted((names_in(p.text)[:2], p.boxes) for p in longer) == [
            (["boy", "blue hat"], boy),
            (["man", "red hat"], man),
        ]
        absent, *_, denial, claim = by_colour(phrases, Random(seed))
        assert not absent.boxes and absent.text.split()[-2] not in ("red", "blue")
        assert denial.text.endswith(("not blue", "n't blue")) and denial.boxes == red
        assert (claim.text, claim.boxes) == ("the hat that is blue", blue)
