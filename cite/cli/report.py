"""`cite report`."""

import json
from argparse import Namespace

from cite.reports.page import write_report


def run(options: Namespace) -> None:
    page, systems, variants = write_report(options.folder)
    if options.json:
        print(json.dumps({"page": str(page), "systems": systems.rows}, indent=2))
        return
    for row, variant in zip(systems.rows, variants, strict=True):
        spread = "" if row["deviation"] is None else f"± {100 * row['deviation']:.1f}"
        print(f"{row['accuracy']:>6.1%} {spread:<7}{variant.label}")
    print(f"Report: {page}")
