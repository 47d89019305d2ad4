"""`cite cache`."""

import json
import time
from argparse import Namespace
from datetime import datetime

from cite.errors import CiteError, in_bytes
from cite.pipeline.cache import Cache, Group

SECONDS_A_DAY = 86_400


def run(options: Namespace) -> None:
    cache = Cache(options.cache_dir)
    groups = cache.groups()
    if options.action == "prune":
        groups = _chosen(groups, options)
        cache.require_idle()
        for group in groups:
            group.remove()
    elif options.keys or options.all or options.older_than is not None:
        raise CiteError("KEY, --older-than and --all go with `cite cache prune`.")

    if options.json:
        rows = [
            group._asdict() | {"folder": str(group.folder), "key": group.key} for group in groups
        ]
        print(json.dumps({"folder": str(cache.folder), "groups": rows}, indent=2))
        return
    print(f"{'Key':<10}{'Kind':<11}{'Files':>9}{'Size':>9}  {'Last used':<12}Made by")
    for group in groups:
        maker = " ".join(
            str(group.settings[key])
            for key in ("name", "model", "root", "storage")
            if key in group.settings
        )
        used = datetime.fromtimestamp(group.last_used)
        print(
            f"{group.key:<10}{group.kind:<11}{group.files:>9,}{in_bytes(group.bytes):>9}"
            f"  {used:%Y-%m-%d}  {maker}"
        )
    total = in_bytes(sum(group.bytes for group in groups))
    print(f"{total} {'removed from' if options.action == 'prune' else 'in'} {cache.folder}")


def _chosen(groups: list[Group], options: Namespace) -> list[Group]:
    if not (options.keys or options.all or options.older_than is not None):
        raise CiteError("Say what to prune: keys from `cite cache`, --older-than DAYS, or --all.")
    if unknown := set(options.keys) - {group.key for group in groups}:
        raise CiteError(f"The cache has no key {min(unknown)}. `cite cache` lists them.")
    latest = time.time() - (options.older_than or 0) * SECONDS_A_DAY
    return [
        g for g in groups if (not options.keys or g.key in options.keys) and g.last_used <= latest
    ]
