"""List, merge or clear stored tuning results."""

import argparse
import re
from pathlib import Path

from tabulate import tabulate

from nbops.runtime.cache.files import remove_abandoned
from nbops.runtime.cache.store import cache_dir
from nbops.tuning import results

_ENTRY = re.compile(r"[0-9a-f]{32}\.json")  # as a store names them


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action")
    listing = actions.add_parser("list", help="show each result (the default)")
    listing.add_argument("--trials", action="store_true", help="and each candidate that was tried")
    merge = actions.add_parser("merge", help="add the results of other cache folders to this one")
    merge.add_argument("folders", nargs="+", type=Path)
    clear = actions.add_parser("clear", help="delete the results")
    clear.add_argument("--all", action="store_true", help="and the compiled kernels")
    parser.set_defaults(trials=False)


def run(args: argparse.Namespace) -> int:
    if args.action == "merge":
        _merge(args.folders)
    elif args.action == "clear":
        _clear(args.all)
    else:
        _list(args.trials)
    return 0


def _list(with_trials: bool) -> None:
    rows = []
    stored = sorted(results.stored(), key=lambda entry: (entry[0].device, entry[0].problem))
    for key, result in stored:
        best = result.best
        state = "failed" if best is None else "measured" if result.measured else "modelled"
        state += "" if result.finished else ", unfinished"
        rows.append([key.problem, key.device, key.version[:8], state, *_columns(best)])
        for trial in result.trials.values() if with_trials else ():
            rows.append(["", "", "", (trial.failure or "tried").splitlines()[0], *_columns(trial)])
    if rows:
        headers = ["problem", "device", "version", "source", "ms", "config"]
        print(tabulate(rows, headers, disable_numparse=True))
    print(f"{len(stored)} tuning results in {cache_dir()}")


def _columns(trial: results.Trial | None) -> list[str]:
    if trial is None:
        return ["", ""]
    settings = (
        f"{name}={'x'.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in trial.settings.items()
    )
    return ["" if trial.seconds is None else f"{1e3 * trial.seconds:.4g}", " ".join(settings)]


def _merge(folders: list[Path]) -> None:
    for folder in folders:
        if not (folder / results.FOLDER).is_dir():
            raise ValueError(f"{folder} is not a cache folder with results in {results.FOLDER}/")
    results.require_writable()
    for folder in folders:
        entries = list(results.stored(folder))
        for key, result in entries:
            results.save(key, result)
        results.require_saved()
        unread = len(list((folder / results.FOLDER).glob("*.json"))) - len(entries)
        skipped = f"; skipped {unread} damaged or of another format" * (unread > 0)
        print(f"Merged {len(entries)} tuning results from {folder}{skipped}")


def _clear(everything: bool) -> None:
    print(f"Deleted {results.clear()} tuning results from {cache_dir()}")
    for folder in cache_dir().glob("*/"):
        remove_abandoned(folder)
    if everything:
        # The folder may hold a user's own files too.
        entries = [file for file in cache_dir().glob("*/*.json") if _ENTRY.fullmatch(file.name)]
        for file in entries:
            file.unlink(missing_ok=True)
        print(f"Deleted {len(entries)} other entries")
