"""`cite export`."""

import json
from argparse import Namespace

from cite.errors import CiteError
from cite.export.coco_results import export_coco
from cite.export.folder import export_folder
from cite.export.onnx_graphs import export_onnx
from cite.grounding.grounder import load


def run(options: Namespace) -> None:
    if options.coco and (options.checkpoint or options.onnx):
        raise CiteError("--coco exports a run's predictions, and takes no --checkpoint or --onnx.")
    if options.annotations and not options.coco:
        raise CiteError("--annotations goes with --coco.")
    if options.coco:
        export_coco(options.coco, options.out, options.annotations)
    elif options.onnx:
        export_onnx(load(options.checkpoint, "cpu").model, options.out)
    else:
        export_folder(load(options.checkpoint, "cpu"), options.out)
    print(json.dumps({"folder": str(options.out)}) if options.json else f"Wrote {options.out}")
