"""The disk cache: its files, and the keys that keep it from going stale."""
