"""The emulator's exceptions."""

from nbops.errors import NbopsError

Source = tuple[str, int]


class KernelFault(NbopsError):
    """The kernel did something that is wrong on a GPU.

    ``kind`` is one of "out-of-bounds", "misaligned", "read-only", "unwritten", "race",
    "missing-wait", "missing-fence", "deadlock", "runaway", "trap", "illegal" and "launch".
    ``ptx_line`` and ``source``, a Python file and line, are None where they are not known.
    """

    def __init__(
        self, kind: str, message: str, ptx_line: int | None = None, source: Source | None = None
    ) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message
        self.ptx_line = ptx_line
        self.source = source

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class Unsupported(NbopsError):
    """The PTX uses an instruction, modifier or directive that the emulator does not model."""


class Violation(Exception):
    """An internal fault, to which the scheduler adds the line and threads to make a KernelFault."""

    def __init__(self, kind: str, message: str, threads: object = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.threads = threads
