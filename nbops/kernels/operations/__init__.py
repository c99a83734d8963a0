"""The table of kernel operations, and the validation of a call against it."""
