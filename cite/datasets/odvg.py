"""ODVG, the JSON Lines of Grounding DINO's trainers: detection and grounding in one format."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from cite.boxes import Box, enclose
from cite.datasets.base import DATASETS, Phrase, Sample
from cite.datasets.coco_files import PhotoPlaces, photo_places
from cite.datasets.files import expecting, json_lines, numbered_lines, read_json, read_start, to_box
from cite.datasets.instances import Instance, sample_of, stated_size
from cite.datasets.label_files import first_files
from cite.datasets.splitting import SelfSplitting, one_a_split, placed, split_of_folder
from cite.folders import subfolders

LAYOUT = "a .jsonl file with `filename` and `detection` or `grounding` on each line"
SUFFIXES = (".jsonl", ".json")  # MMDetection names its JSON Lines .json
TASK_KEY = re.compile(r'"(detection|grounding)"\s*:\s*\{')


@DATASETS.register("odvg")
class Odvg(SelfSplitting):
    file: Path | None = None  # by default the one file, or one for each split

    @classmethod
    def recognises(cls, root: Path) -> bool:
        return bool(_files_in(root))

    @cached_property
    def files(self) -> dict[str, Path]:
        if self.file or self.root.is_file():
            return {"": self.root / (self.file or "")}
        if not (found := _files_in(self.root)):
            raise self.wrong_root("has no ODVG file", LAYOUT)
        return one_a_split(self.root, found, "ODVG files")

    @cached_property
    def folders(self) -> list[Path]:
        base = self.images or (self.root.parent if self.root.is_file() else self.root)
        return [base / folder for folder in photo_places(base)]

    def class_names(self) -> list[str]:
        for path in self._label_maps():
            with expecting(path):
                return [name for _, name in sorted((int(k), v) for k, v in read_json(path).items())]
        return []

    def sources(self) -> list[Path]:
        return [*self.files.values(), *self.folders[1:]]

    def read(self) -> Iterator[tuple[str, Sample]]:
        return self.with_splits(
            [
                placed(split, sample)
                for split, path in self.files.items()
                for sample in self._samples(path, split)
            ]
        )

    def _label_maps(self) -> list[Path]:
        folders = dict.fromkeys(path.parent for path in self.files.values())
        return sorted(path for folder in folders for path in folder.glob("*label*map*.json"))

    def _samples(self, path: Path, split: str) -> list[Sample]:
        samples: dict[str, Sample] = {}
        for line, record in json_lines(path, numbered_lines(path)):
            with expecting(f"{path}, line {line}"):
                sample = self._sample(record)
            if earlier := samples.get(sample.file):  # a photo has a line for each caption
                sample = earlier._replace(
                    phrases=[*earlier.phrases, *sample.phrases],
                    exhaustive=earlier.exhaustive and sample.exhaustive,
                )
            samples[sample.file] = sample
        places = PhotoPlaces(self.folders[0], path, split, samples.keys())
        return [sample._replace(file=places.find(name)) for name, sample in samples.items()]

    def _sample(self, record: dict[str, Any]) -> Sample:
        if "detection" not in record and "grounding" not in record:
            raise ValueError("a line needs `detection` or `grounding`")
        instances = (
            Instance(str(entry["category"]).strip(), to_box(entry["bbox"]))
            for entry in (record["detection"]["instances"] if "detection" in record else ())
        )
        name = record["filename"].replace("\\", "/")
        sample = sample_of(self, name, stated_size(record), instances)
        if "grounding" not in record:
            return sample
        described = self.with_text(_phrases(record["grounding"]))
        return sample._replace(phrases=[*sample.phrases, *described], exhaustive=False)


def starts_as_odvg(path: Path) -> bool:
    start = read_start(path).lstrip()
    first_line = start.partition("\n")[0]
    return (
        path.suffix.lower() in SUFFIXES
        and start.startswith("{")
        and bool(TASK_KEY.search(first_line))
    )


def _files_in(root: Path) -> list[Path]:
    if root.is_file():
        return [root] if starts_as_odvg(root) else []
    inner = (f for f in subfolders(root) if split_of_folder(f.name) or f.name == "annotations")
    paths = (path for f in (root, *inner) for end in SUFFIXES for path in first_files(f, end))
    return list(filter(starts_as_odvg, paths))


def _phrases(grounding: dict[str, Any]) -> list[Phrase]:
    """A region's boxes make one answer. Several regions of one phrase are an answer each."""
    regions: dict[str, list[list[Box]]] = defaultdict(list)
    for region in grounding["regions"]:
        texts, corners = region["phrase"], region["bbox"]
        boxes = [to_box(one) for one in (corners if isinstance(corners[0], list) else [corners])]
        for text in texts if isinstance(texts, list) else [texts]:
            regions[" ".join(text.split())].append(boxes)
    caption = grounding.get("caption") or ""
    return [
        Phrase(text, found[0], (), caption)
        if len(found) == 1
        else Phrase(text, list(dict.fromkeys(map(enclose, found))), (), caption, merged=False)
        for text, found in regions.items()
    ]
