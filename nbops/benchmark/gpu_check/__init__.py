"""``make gpu-check``: the self-tests, tests and benchmark suites on a GPU, in one bounded run."""
