"""Choosing a kernel's config: by the cost model, from the offline file, or by a search."""
