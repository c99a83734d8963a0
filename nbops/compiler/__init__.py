"""``to_static`` and ``compile``: tracing a function once, and running a program in its place."""

from nbops.compiler.compiled import compile

__all__ = ["compile"]
