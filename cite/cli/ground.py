"""`cite ground`."""

import json
import logging
from argparse import Namespace
from dataclasses import asdict

from cite.cli.photos import PhotoJob, describe_box, prompts_of
from cite.errors import CiteError
from cite.grounding.grounder import load
from cite.grounding.questions import check_question
from cite.grounding.results import Hit
from cite.runtime import progress
from cite.words import locate_phrases, split_words

log = logging.getLogger(__name__)


def run(options: Namespace) -> None:
    question = check_question(prompts_of(options), options.caption, options.top)
    if not question.phrases:
        raise CiteError("Give a PHRASE to find, such as 'a red hat', or an --example.")
    job = PhotoJob(options)
    grounder = load(options.checkpoint, options.device, options.precision)
    if options.caption:
        texts = [phrase for phrase in question.phrases if isinstance(phrase, str)]
        _warn_about_caption(texts, options.caption, grounder.model.reads_captions)

    rows = []
    outcomes = grounder.stream(job.photos, [question] * len(job.photos), options.top, job.tiles)
    for path, hits in job.readable(progress(outcomes, "Grounding", "photo", len(job.photos))):
        if options.json:
            rows += [({"image": str(path)} if job.is_folder else {}) | asdict(hit) for hit in hits]
        else:
            print("\n".join(f"{path}: " * job.is_folder + _line(hit) for hit in hits))
    if options.json:
        print(json.dumps(rows, indent=2))
    job.finish()


def _warn_about_caption(phrases: list[str], caption: str, reads_captions: bool) -> None:
    if not reads_captions:
        log.warning("This model does not use captions; each phrase is answered alone.")
        return
    for phrase in phrases:
        if locate_phrases([split_words(phrase)], split_words(caption)) == [None]:
            log.warning(f"{phrase!r} is not in the caption, so it is answered alone.")


def _line(hit: Hit) -> str:
    line = f"{describe_box(hit)}, presence {hit.presence:.2f}"
    return line + " (probably absent)" * (not hit.present)
