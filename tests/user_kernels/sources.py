"""Finding a kernel's lines by the comments on them."""

import inspect


def line_of(kernel, marker):
    """The file and line of the statement that ends in ``# marker``."""
    function = inspect.unwrap(kernel)
    lines, first = inspect.getsourcelines(function)
    (offset,) = (number for number, line in enumerate(lines) if line.endswith(f"# {marker}\n"))
    return function.__code__.co_filename, first + offset
