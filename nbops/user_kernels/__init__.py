"""A user's own kernels: launching, inspecting and tuning them. See docs/user-kernels.md."""
