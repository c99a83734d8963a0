"""Loading generated CPU kernels. Where many are new, further processes help to compile them."""

import contextlib
from collections.abc import Callable, Sequence

from nbops.compiler.codegen.text import KernelSource
from nbops.runtime import progress
from nbops.runtime.cpu import cpu_jit, threads
from nbops.tuning import workers

_PARAMETERS = "int64*", "int64", "int64", "int64"
_KERNELS_PER_HELPER = 10  # it takes as long to start as five take to compile
_MOST_HELPERS = 4

_loaded: dict[str, cpu_jit.NativeFunction] = {}  # by text


def load(name: str, text: str) -> cpu_jit.NativeFunction:
    def define() -> Callable[..., None]:
        from nbops.compiler.codegen.cpu_dialect import binding

        return binding().function(name, text)

    return _loaded.get(text) or _loaded.setdefault(text, cpu_jit.load(text, _PARAMETERS, define))


def load_all(sources: Sequence[KernelSource]) -> list[cpu_jit.NativeFunction]:
    unloaded = {source.text: source.name for source in sources if source.text not in _loaded}
    new = [(unloaded[text], text) for text in unloaded if not cpu_jit.is_cached(text, _PARAMETERS)]
    if new:
        _compile(new)
    return [load(source.name, source.text) for source in sources]


def _compile(kernels: list[tuple[str, str]]) -> None:
    """The helpers start from the last, and this process from the first."""
    helpers = min(len(kernels) // _KERNELS_PER_HELPER, threads.count() - 1, _MOST_HELPERS)
    pool = workers.Pool(helpers)
    with contextlib.closing(pool), progress.compiling(len(kernels)) as shown:
        jobs = [pool.submit(workers.Job(x[1], f"{__name__}:load", x)) for x in kernels[::-1]]
        for kernel, job in zip(kernels, jobs[::-1], strict=True):
            if job is not None:
                job.cancel()  # one that is running is not waited for, as a helper may hang
            load(*kernel)
            shown.done += 1
