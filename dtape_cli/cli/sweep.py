"""Several runs in one command: their combinations, and doing those that are not yet finished."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from dtape_cli.cli.sharding import Worker
from dtape_cli.experiment.records import Record, read_record
from dtape_cli.experiment.run import Run
from dtape_cli.methods.registry import MethodChoice, default_options
from dtape_cli.progress import log


def combinations(methods: Sequence[MethodChoice], values: dict[str, list[Any]]) -> list[MethodChoice]:
    """An option goes to the methods that have it. One that none has goes to all, which refuse it."""
    known = {key for method in methods for key in default_options(method.kind)}
    choices: list[MethodChoice] = []
    for method in methods:
        keys = [key for key in values if key in default_options(method.kind) or key not in known]
        for chosen in product(*(values[key] for key in keys)):
            choice = method.with_options(dict(zip(keys, chosen, strict=True)))
            if choice not in choices:
                choices.append(choice)
    return choices


def one_for_each_plan(runs: Iterable[Run]) -> list[Run]:
    """Runs with the same setting and samplers need the same projections."""
    return list({(run.stream.setting, *run.recipe.samplers): run for run in runs}.values())


@dataclass
class Sweep:
    """Runs are dealt out in turn, so workers need not agree on what is finished."""

    runs: Sequence[Run]
    worker: Worker

    def __post_init__(self) -> None:
        part = self.worker.part
        own = range(part.number, len(self.runs), part.of)
        stored = {number: self.runs[number].stored_record() for number in own}
        self._records = {number: record for number, record in stored.items() if record}
        self.left = {number: self.runs[number] for number in own if number not in self._records}

    def _share_the_projecting(self) -> None:
        """Or each worker would project the same images."""
        for run in one_for_each_plan(self.runs):
            plan = replace(run.plan, part=self.worker.part)
            with run.dataset:
                plan.fill(plan.announce(run.confirm_long_job))
        self.worker.wait_for_all()

    def finish(self) -> tuple[dict[int, Record], dict[str, int]]:
        """For rank 0: all ranks' records by the number of their run, and how many runs were done and skipped."""
        if self.worker.part.of > 1:
            self._share_the_projecting()
        for count, (number, run) in enumerate(self.left.items(), 1):
            label = run.recipe.describe_method()["label"]
            log.info(f"Run {count} of {len(self.left)}: {label}, {run.stream.setting}, seed {run.stream.seed}")
            with redirect_stdout(sys.stderr):  # the user's method may print
                self._records[number] = run.execute()

        own = {"paths": [(number, record["path"]) for number, record in self._records.items()], "ran": len(self.left)}
        ranks = self.worker.gather(own)
        paths = sorted(pair for rank in ranks for pair in rank["paths"])
        found = {number: self._records.get(number) or read_record(Path(path)) for number, path in paths}
        ran = sum(rank["ran"] for rank in ranks)
        return {number: one for number, one in found.items() if one}, {"ran": ran, "skipped": len(paths) - ran}
