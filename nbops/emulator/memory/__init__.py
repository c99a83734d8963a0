"""Global, shared, local and parameter memory, and tensor maps. Every access is checked."""
