"""Native code on the CPU: its compiler, its thread pool and its memory."""
