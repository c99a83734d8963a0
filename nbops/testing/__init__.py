"""Checks for gradients."""

from nbops.testing.gradients import gradcheck

__all__ = ["gradcheck"]
