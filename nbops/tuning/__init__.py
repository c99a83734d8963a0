"""Autotuning: the search and its stored results. It knows no particular kernel."""
