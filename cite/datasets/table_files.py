"""Find the tables of labels in a folder."""

import re
from pathlib import Path

from cite.datasets.files import read_start
from cite.datasets.odvg import starts_as_odvg
from cite.datasets.splitting import split_of_folder
from cite.datasets.table_boxes import has_box_columns
from cite.datasets.table_columns import lacking
from cite.datasets.table_rows import HEADERLESS_ROW, JSON_SUFFIXES, WORKBOOK_SUFFIXES, column_key
from cite.folders import subfolders

SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
TABLE_FOLDERS = ("annotations", "labels", "data", "images")


def tables_in(root: Path) -> list[Path]:
    """Those of the root or else of its folders. Failing both, what a user may take for one."""
    own = _files_in(root, SUFFIXES)
    inner = [
        path
        for folder in subfolders(root)
        if split_of_folder(folder.name) or folder.name.lower() in TABLE_FOLDERS
        for path in _files_in(folder, SUFFIXES)
    ]
    return (
        list(filter(starts_as_labels, own))
        or list(filter(starts_as_labels, inner))
        or own
        or _files_in(root, WORKBOOK_SUFFIXES)
    )


def starts_as_labels(path: Path) -> bool:
    """In any encoding, so that reading can go on to say what is wrong with the file."""
    if path.suffix.lower() not in SUFFIXES or starts_as_odvg(path):
        return False
    start = read_start(path).replace("\r", "\n")
    keys = {column_key(cell) for cell in re.split(r"[,;|:\t\n]", start)}
    if not has_box_columns(keys):  # a table of whole photos' classes
        keys -= {"class", "classname", "labelname"}
    return not lacking(keys, {}) or HEADERLESS_ROW.match(start) is not None


def _files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return sorted(
        path
        for path in folder.glob("*")
        if path.suffix.lower() in suffixes and not path.name.startswith((".", "~$"))
    )
