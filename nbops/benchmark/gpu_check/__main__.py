import sys

from nbops.benchmark.gpu_check.command import main

if __name__ == "__main__":
    sys.exit(main())
