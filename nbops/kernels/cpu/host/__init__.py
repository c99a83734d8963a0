"""Host code of the native kernels: it describes a problem as tasks, and launches them."""
