"""Functions of functions, built on the engine: ``vmap``, ``jvp``, ``jacobian``, ``checkpoint``."""
