"""Find a model by its name: the bundled one, a folder, a hub id, or a bare detector."""

import re
from os import PathLike
from pathlib import Path

from cite.errors import CiteError
from cite.features.detector import FAMILIES, Detector
from cite.features.hub import Snapshot, download
from cite.grounding.saved import WEIGHTS, Model, load_model
from cite.model import Sizes
from cite.runtime import Runtime

FOLDER = Path(__file__).parent.parent / "bundled"
# "bundled" is today's. A run records the full name, so that it can go on after an upgrade.
TODAYS, EARLIER = "bundled-reader", "bundled-ranker"
BUNDLED = {"bundled": FOLDER, TODAYS: FOLDER, EARLIER: FOLDER / "ranker"}
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

type ModelName = str | PathLike[str] | None


def is_bundled(name: object) -> bool:
    """A folder of that name comes first."""
    return name in BUNDLED and not Path(str(name)).exists()


def open_model(name: ModelName, runtime: Runtime) -> Model:
    """`None` and "bundled" name the bundled model."""
    path = FOLDER if name is None else Path(name).expanduser()
    on_hub = False
    if not path.exists():
        # "runs/typo" is a mistyped path, not somebody's repository, if there is a folder "runs".
        on_hub = isinstance(name, str) and bool(HUB_ID.fullmatch(name)) and not path.parent.exists()
        if not on_hub and not is_bundled(name):
            raise CiteError(f"{path} does not exist. Give a run's model/ folder, or a hub id.")
        path = download(str(name), None, ("config.json",)) if on_hub else BUNDLED[str(name)]
    kind = Snapshot(path, "").model_type
    if kind in FAMILIES:
        source = Detector(model=str(name if on_hub else path)).place(runtime)
        return Model.of_detector(source, Sizes(*source.sizes()), runtime.device)
    if kind:
        raise CiteError(f"{name} is a {kind} model. Give a CITE model, an OWL-ViT or an OWLv2.")
    return load_model(download(str(name), None, ("*", WEIGHTS)) if on_hub else path, runtime)
