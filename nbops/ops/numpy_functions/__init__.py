"""The functions that only NumPy's and SciPy's own names reach. They load when one is first used."""
