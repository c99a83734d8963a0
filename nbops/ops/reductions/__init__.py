"""Ops along axes: sums, scans, statistics and softmax."""
