"""A matrix product of two layouts, with its epilogue: what every tiled launch computes."""

from dataclasses import dataclass

import numpy as np

from nbops.kernels.cuda.device.epilogues import Epilogue
from nbops.kernels.cuda.device.layouts import Layout, Matrix
from nbops.kernels.cuda.device.reduce import Finisher
from nbops.kernels.cuda.device.transforms import Sink, Transform
from nbops.kernels.cuda.host.views import View, padded

_NOWHERE = Sink()


@dataclass(frozen=True)
class Operand:
    data: tuple[View, ...]  # more than one if the transform combines them
    layout: Layout
    k_major: bool  # whether K runs along the layout's columns
    transform: Transform | None = None
    sink: Sink = _NOWHERE  # gets the transform's result


@dataclass(frozen=True)
class Product:
    name: str
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    epilogue: Epilogue
    result: Layout
    batches: int = 1
    tf32: bool = False
    finisher: Finisher | None = None  # of the epilogue's column totals, if it has any
    groups: int = 1  # among the batches; they vary fastest

    @property
    def dtype(self) -> np.dtype:
        return self.a.data[0].dtype

    @property
    def columns(self) -> int:
        return padded(self.n, self.epilogue.dtype)

    @property
    def can_split(self) -> bool:
        """Column totals need finished sums, and phases differ in depth."""
        return self.finisher is None and isinstance(self.result, Matrix)
