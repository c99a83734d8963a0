"""Finding the fastest of several ways to run something, and remembering it. Knows no kernel."""
