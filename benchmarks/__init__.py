"""Speed and memory, beside plain baselines. Run `python -m benchmarks --help` from the checkout."""
