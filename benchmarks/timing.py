"""Interleaved timing, and the printed table."""

import statistics
import time


def medians(contenders, repeats, warm_up=True):
    """Median seconds of each function. They take turns, so a noisy moment falls on all alike.

    Each must return with its result on the host.
    """
    times = {name: [] for name in contenders}
    for _ in range(repeats + warm_up):
        for name, function in contenders.items():
            started = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(found[warm_up:]) for name, found in times.items()}


def print_header():
    print("| Work | Baseline | dtape | Ratio | Check |\n|---|--:|--:|--:|---|")


def print_row(work, ours, unit, baseline=None, ratio=None, check=""):
    figures = ["" if value is None else f"{value:,.{0 if value >= 100 else 2}f} {unit}" for value in (baseline, ours)]
    print(f"| {work} | {' | '.join(figures)} | {'' if ratio is None else f'{ratio:.2f}×'} | {check} |", flush=True)
