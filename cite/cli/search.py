"""`cite search`."""

import json
from argparse import Namespace
from dataclasses import asdict

from cite.cli.match import matcher_from
from cite.images import require_photos_in
from cite.matching.matcher import find_method, make_query
from cite.matching.search import PhotoIndex, check_counts


def run(options: Namespace) -> None:
    # Mistakes should not wait for the models, or for a large folder's index.
    make_query(options.caption, options.triplet)
    method = find_method(options.method)
    check_counts(options.top, options.rerank)
    require_photos_in(options.folder)
    index = PhotoIndex(options.folder, matcher_from(options))
    results = index.search(
        options.caption, options.top, options.rerank, method, options.triplet, refresh=False
    )
    if options.json:
        print(json.dumps(list(map(asdict, results)), indent=2, default=str))
        return
    for result in results:
        print(f"{result.score:7.4f}  {result.image}")
