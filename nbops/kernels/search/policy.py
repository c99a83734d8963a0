"""The flags that control tuning: its switch, its budget and the offline file."""

import warnings

from nbops import flags
from nbops.errors import NbopsWarning
from nbops.kernels.search import offline
from nbops.tuning import results

Epoch = tuple[int, int]

_SWITCH = "enable_blaslt_global_search"
_FILE = "cublaslt_device_best_config"


def epoch(asked: bool = False) -> Epoch | None:
    """What a cached choice depends on, besides its problem. None if only the model has a say."""
    if asked or flags.value(_SWITCH) or flags.value(_FILE):
        return flags.generation(), results.generation()
    return None


def is_on(asked: bool = False) -> bool:
    """Whether the search is on. ``asked`` is a call's own ``exhaustive_search``."""
    return asked or flags.value(_SWITCH)


def budget() -> float:
    return flags.value("search_budget")


def offline_file() -> offline.OfflineFile | None:
    """The file that the flags put in force."""
    path = flags.value(_FILE)
    if not path:
        return None
    if not flags.value(_SWITCH):
        message = f"FLAGS_{_FILE} is ignored unless FLAGS_{_SWITCH} is on too"
        warnings.warn(message, NbopsWarning, stacklevel=2)
        return None
    try:
        file = offline.read(path)
    except OSError as error:
        reason = f"FLAGS_{_FILE} names a file that cannot be read ({error.strerror})"
        raise type(error)(error.errno, reason, path) from None
    if not file.rows:
        warnings.warn(f"FLAGS_{_FILE}: {path} has no rows", NbopsWarning, stacklevel=2)
    return file
