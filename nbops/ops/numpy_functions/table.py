"""Every function of this package, by the name under which users call it."""

from nbops.ops.common import Function
from nbops.ops.numpy_functions import arranging, linalg, mathematics, special, sums

_MODULES = {
    "numpy": arranging.FUNCTIONS | mathematics.FUNCTIONS | sums.FUNCTIONS,
    "numpy.linalg": linalg.FUNCTIONS,
    "scipy.special": special.FUNCTIONS,
}
FUNCTIONS: dict[str, Function] = {
    f"{module}.{name}": function
    for module, functions in _MODULES.items()
    for name, function in functions.items()
}
