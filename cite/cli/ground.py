"""`cite ground`."""

import json
from argparse import Namespace
from dataclasses import asdict

from cite.cli.photos import PhotoJob, describe_box, prompts_of
from cite.errors import CiteError
from cite.grounding.grounder import load
from cite.grounding.questions import check_question
from cite.grounding.results import Hit
from cite.runtime import progress


def run(options: Namespace) -> None:
    question = check_question(prompts_of(options), options.caption, options.top)
    if not question.phrases:
        raise CiteError("Give a PHRASE to find, such as 'a red hat', or an --example.")
    job = PhotoJob(options)
    grounder = load(options.checkpoint, options.device, options.precision)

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


def _line(hit: Hit) -> str:
    line = f"{describe_box(hit)}, presence {hit.presence:.2f}"
    return line + " (probably absent)" * (not hit.present)
