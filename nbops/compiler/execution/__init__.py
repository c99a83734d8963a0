"""Running a fused program: memory planning, tiling and kernel launches."""
