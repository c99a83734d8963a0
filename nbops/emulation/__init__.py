"""``nbops emulate``: numba.cuda with the emulator in its driver's place. See docs/emulate.md."""
