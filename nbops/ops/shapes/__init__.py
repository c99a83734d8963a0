"""Ops that rearrange, slice and index arrays."""
