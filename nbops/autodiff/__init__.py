"""Reverse-mode automatic differentiation on a tape, and tracing.

The engine is three files. ``tape`` records ops and walks back over them, ``traits`` is the table
that tells it how to differentiate each op, and ``functional`` is ``grad`` and ``backward``.

``dispatch`` runs an op on a ``tensor``, and ``rules`` calls its gradient rule. The ops and their
rules are in ``nbops.ops``, which registers them through ``definition``. ``nbops.transforms``
builds ``jvp`` and ``vmap`` on all this.
"""
