"""Instructions that each thread runs on its own registers: arithmetic, logic and moves."""
