"""The GPU kernels: tile order x operand loaders x main loop x epilogue."""
