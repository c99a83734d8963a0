"""Choosing a kernel's config: by the cost model, from the offline file, or by a search.

None of this is compiled, so a change here leaves compiled kernels and measured results valid.
"""
