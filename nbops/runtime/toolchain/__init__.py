"""From Python to PTX to machine code. Only this package calls numba.cuda's compiler and ptxas."""
