import types

import numpy as np
import pytest

from nbops.runtime.fingerprint import callees, fingerprint

SOURCE = """
def helper(value):
    return value * settings.GAIN
def kernel(point):
    return helper(point.x) + TABLE[0]
"""


def made(source=SOURCE, gain=2, **changes):
    settings = types.ModuleType("settings")
    settings.GAIN = gain
    namespace = {"__name__": "__main__", "settings": settings, "TABLE": np.ones(3), **changes}
    exec(source, namespace)
    return namespace["kernel"]


@pytest.mark.parametrize(
    "change",
    [{"gain": 3}, {"gain": 2.0}, {"TABLE": np.zeros(3)}, {"source": SOURCE.replace("*", "/")}],
)
@pytest.mark.parametrize("module", ["__main__", "statistics"])
def test_whatever_is_frozen_into_the_code_counts(change, module):
    assert fingerprint(made(__name__=module, **change)) != fingerprint(made(__name__=module))


def test_a_global_named_like_an_attribute_does_not():
    assert fingerprint(made(x=np.zeros(2))) == fingerprint(made(x=np.ones(2)))


def test_callees():
    assert [function.__name__ for function in callees(made())] == ["helper"]
