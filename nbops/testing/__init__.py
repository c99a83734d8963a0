"""Checks for gradients, and for ops of your own."""

from nbops.testing.gradients import gradcheck
from nbops.testing.op_check import check_op

__all__ = ["check_op", "gradcheck"]
