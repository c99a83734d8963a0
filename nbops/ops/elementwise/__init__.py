"""Ops on each element alone: arithmetic, elementary functions, logic and activations."""
