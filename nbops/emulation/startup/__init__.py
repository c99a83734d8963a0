"""The folder that ``nbops emulate`` puts first on ``PYTHONPATH``. It holds nothing else."""
