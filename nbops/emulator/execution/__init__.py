"""Running a kernel: decoding it, checking a launch, and scheduling its threads."""
