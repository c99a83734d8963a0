"""Device code: the structs that GPU kernels are composed from."""
