"""`python -m benchmarks [NAME [OPTION...]]` runs one benchmark: `gateways`, unless another is named."""

import sys
from importlib import import_module

if __name__ == "__main__":
    has_name = sys.argv[1:] and not sys.argv[1].startswith("-")
    import_module(f"benchmarks.{sys.argv.pop(1) if has_name else 'gateways'}").main()
