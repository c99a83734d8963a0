"""Synchronisation: block barriers, mbarriers, and groups of asynchronous operations."""
