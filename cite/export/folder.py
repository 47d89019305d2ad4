"""A model folder with its pretrained models inside, which needs no network."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cite.errors import CiteError
from cite.features.hub import SMALL_FILES, weight_files
from cite.features.source import SECOND_COPY
from cite.grounding.grounder import Grounder
from cite.grounding.saved import own_copy
from cite.storage import replacing


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a place to fill, which becomes `folder` once it is complete."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise CiteError(f"{folder} exists, and an export never overwrites. Choose another name.")
    with replacing(folder.resolve()) as partial:
        yield partial


def export_folder(grounder: Grounder, folder: Path) -> None:
    parts = grounder.model.source.parts
    for group, part in parts.items():
        if not part.stands_alone:
            raise CiteError(f"This model reads its {group} from files, so it cannot stand alone.")
    with new_folder(folder) as partial:
        grounder.model.save(partial)
        for group, part in parts.items():
            if hub := part.pretrained():
                _copy(hub.folder, own_copy(partial, group))
        if encoder := grounder.model.whole_detail.encoder:
            (group,) = parts
            hub = grounder.model.source.second_encoder(encoder).pretrained()
            _copy(hub.folder, own_copy(partial, group) / SECOND_COPY)


def _copy(model: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    small = (path for pattern in SMALL_FILES for path in model.glob(pattern))
    for path in (*small, *weight_files(model)):
        shutil.copyfile(path, folder / path.name)
