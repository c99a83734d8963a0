"""The emulator's exceptions."""

from collections.abc import Callable

from nbops.errors import NbopsError

Source = tuple[str, int]

KINDS = (
    *("out-of-bounds", "misaligned", "read-only", "unwritten", "absent-lane", "race"),
    *("missing-wait", "missing-fence", "deadlock", "runaway", "trap", "illegal", "launch"),
)


class KernelFault(NbopsError):
    """The kernel did something that is wrong on a GPU.

    ``kind`` is one of "out-of-bounds", "misaligned", "read-only", "unwritten", "absent-lane",
    "race", "missing-wait", "missing-fence", "deadlock", "runaway", "trap", "illegal" and "launch".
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


class IndexPastAxis(KernelFault):
    """An index that NumPy would refuse. If it leaves the array, the access is a fault as well."""


class IndexInsideArray(IndexPastAxis):
    """One that lands on another element of the same array."""


class Unsupported(NbopsError):
    """The PTX uses an instruction, modifier or directive that the emulator does not model."""


# Is given each fault that a launch can go on from. It raises to stop the launch.
FaultHandler = Callable[[KernelFault], None]


class Violation(Exception):
    """An internal fault, to which a `Reporter` adds the line and threads to make a KernelFault."""

    def __init__(
        self,
        kind: str,
        message: str,
        threads: object = None,
        fault: type[KernelFault] = KernelFault,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.threads = threads
        self.fault = fault
