"""``to_static``: tracing a function once for each signature, and running the program instead."""
