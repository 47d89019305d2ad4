"""`cite match`."""

import json
from argparse import Namespace
from dataclasses import asdict

from cite.drawing import PALETTE, Mark, check_picture_path, draw_photo, save_picture
from cite.images import photo_size
from cite.matching.matcher import Matcher, find_method, make_query


def matcher_from(options: Namespace) -> Matcher:
    names = ("encoder", "detector", "llm", "llm_url", "llm_timeout", "device", "precision")
    given = {name: getattr(options, name) for name in (*names, "cache_dir")}
    return Matcher(**{name: value for name, value in given.items() if value is not None})


def run(options: Namespace) -> None:
    make_query(options.caption, options.triplet)
    method = find_method(options.method)
    photo_size(options.image)
    if options.out:
        check_picture_path(options.out)
    match = matcher_from(options).match(options.image, options.caption, method, options.triplet)
    if options.out:
        marks = [
            Mark(part.box, part.text, PALETTE[number % len(PALETTE)], f"{part.weight:.3f}")
            for number, part in enumerate(match.entities)
            if part.box
        ]
        save_picture(draw_photo(options.image, marks), options.out)
    if options.json:
        print(json.dumps({"method": options.method} | asdict(match), indent=2))
        return
    print(f"Score {match.score:.4f} ({options.method}); the encoder alone {match.global_score:.4f}")
    for part in (*match.entities, *match.relations):
        box = f"[{', '.join(f'{value:.0f}' for value in part.box)}] " if part.box else ""
        print(f"  {part.text}: {box}weight {part.weight:.3f}")
    for text, score in match.triplets:
        print(f"  {text}: score {score:.4f}")
    for note in match.notes:
        print(note)
