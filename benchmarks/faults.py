"""Approved writes through PostgreSQL, Redis and two workers, while all of them fail: `python -m benchmarks faults`.

It starts its own PostgreSQL and Redis. The upstream app's count of effects is compared with the ledger, and the
exit status is 1 if any guarantee was violated.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from harness.fault_run import run_with_faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writes", type=int, default=10_000)
    parser.add_argument("--every", type=int, default=200, help="writes between two faults")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        report = run_with_faults(Path(directory), options.writes, options.every, options.seed)
    print(json.dumps(report, indent=2))
    sys.exit(any(report["broken"].values()))
