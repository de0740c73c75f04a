"""Builds the CUDA kernels into the user's cache, if they are out of date, and prints the path."""

import argparse
import sys

from packattn.backends.cuda import extension

parser = argparse.ArgumentParser(prog=f"python -m {extension.__name__}", description=__doc__)
parser.add_argument("arch", nargs="?", help="such as sm_90 (default: sm_80, sm_90 and sm_120)")
try:
    print(extension.build(parser.parse_args().arch))
except (extension.BuildError, ValueError) as error:
    sys.exit(f"error: {error}")
