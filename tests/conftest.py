import os
import tempfile

# Set before nbops reads its flags, and inherited by subprocesses: tests leave the user's cache
# alone. Name a folder yourself to keep compiled kernels from one run to the next.
if not os.environ.get("FLAGS_cache_dir"):  # noqa: SIM112
    _cache = tempfile.TemporaryDirectory(prefix="nbops-tests-")
    os.environ["FLAGS_cache_dir"] = _cache.name  # noqa: SIM112
