"""`cite detect`."""

import json
import logging
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from cite.cli.photos import PhotoJob, describe_box, prompts_of
from cite.errors import CiteError
from cite.export.labels import Labelled, check_labels_folder, write_labels
from cite.grounding.grounder import Grounder, load
from cite.grounding.questions import Prompt, check_question, check_threshold
from cite.grounding.results import Hits
from cite.images import photo_size

log = logging.getLogger(__name__)

type Results = Iterable[tuple[Path, Hits]]


def run(options: Namespace) -> None:
    given = check_question(prompts_of(options)).phrases
    check_threshold(options.threshold)
    job = PhotoJob(options)
    _check_labels(options)
    grounder = load(options.checkpoint, options.device, options.precision)
    prompts = grounder.prompts_to_detect(given or None)
    _say_how_read(grounder, prompts)

    outcomes = grounder.stream_detections(job.photos, given or None, options.threshold, job.tiles)
    printer = _as_json if options.json else _as_counts if job.is_folder else _as_boxes
    results = printer(job.readable(outcomes))
    if options.labels:
        root = options.image if job.is_folder else options.image.parent
        names = list(dict.fromkeys(map(str, prompts)))
        write_labels(
            options.labels, options.format or "coco", names, root, _labelled(results, root)
        )
        log.info(f"Labels: {options.labels}")
    else:
        deque(results, maxlen=0)
    job.finish()


def _check_labels(options: Namespace) -> None:
    if options.format and not options.labels:
        raise CiteError("--format goes with --labels DIR.")
    if options.labels:
        check_labels_folder(options.labels, options.image)
        if options.out and options.out.resolve().is_relative_to(options.labels.resolve()):
            raise CiteError("--out lies inside --labels, where pictures would be taken for photos.")


def _say_how_read(grounder: Grounder, prompts: list[Prompt]) -> None:
    if not grounder.classes:
        return
    for prompt, (model, match) in zip(
        prompts, grounder.prompter.readers(prompts, True), strict=True
    ):
        if not match:
            log.info(f"{str(prompt)!r} is none of the trained classes, and is detected zero-shot.")
        elif match.described:
            log.info(f"{prompt!r} is looked for among the trained classes' objects.")
        elif (name := model.config.classes[match.place]) != prompt:
            log.info(f"{prompt!r} is read as the trained class {name!r}.")


def _as_json(results: Results) -> Iterator[tuple[Path, Hits]]:
    """A row at a time, so that a large folder takes no memory."""
    separator = "["
    for path, hits in results:
        for hit in hits:
            row = {"image": str(path), "phrase": hit.phrase, "box": hit.box, "score": hit.score}
            print(f"{separator}\n  {json.dumps(row)}", end="")
            separator = ","
        yield path, hits
    print("[]" if separator == "[" else "\n]")


def _as_boxes(results: Results) -> Iterator[tuple[Path, Hits]]:
    for path, hits in results:
        print(*map(describe_box, hits), f"Found: {_counts(hits.counts)}", sep="\n")
        yield path, hits


def _as_counts(results: Results) -> Iterator[tuple[Path, Hits]]:
    total: Counter[str] = Counter()
    photos = 0
    for path, hits in results:
        print(f"{path}: {_counts(+Counter(hits.counts)) or 'nothing'}")
        total.update(hits.counts)
        photos += 1
        yield path, hits
    print(f"Found in {photos:,} photos: {_counts(total)}")


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{phrase} {count:,}" for phrase, count in counts.items())


def _labelled(results: Results, root: Path) -> Iterator[Labelled]:
    for path, hits in results:
        found = hits.class_ids.tolist(), [hit.box for hit in hits], hits.scores.tolist()
        yield Labelled(path.relative_to(root).as_posix(), photo_size(path), *found)
