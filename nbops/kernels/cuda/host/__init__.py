"""Host code: from shapes and strides to a plan of allocations and launches."""
