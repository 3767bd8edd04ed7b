"""Kill dtape at seeded random moments, and check that a rerun ends with the uninterrupted result.

The test suite makes a few kills. For many: KILLS_EACH=125 pytest tests/test_kills.py -s
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mirror import patch_catalogue

from dtape_cli.cli.app import main

# Each process is forked from one that has done the imports, which would otherwise take most of the time.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    ["dtape_cli.api", "dtape_cli.cli.app", "dtape_cli.experiment.run", "dtape_cli.datasets.corrupting", "torch._dynamo",
     "diffusers.models.unets.unet_2d", "diffusers.schedulers.scheduling_ddpm", "sklearn.linear_model", "pytest"]
)  # fmt: skip


@dataclass
class Job:
    arguments: Callable
    result: Callable
    first_notes: tuple = ("data:",)
    mirror: Path | None = None
    prepare: Callable = lambda dtape: None
    is_done: Callable = lambda dtape: False  # for a command that refuses to replace what it has finished


def _run(arguments, workdir, mirror, log):
    os.environ.update(DTAPE_WORKDIR=workdir, DTAPE_SAVE_SECONDS="0.02")
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    if mirror:
        patch_catalogue(mirror)
    sys.argv = ["dtape", *arguments]
    main()


def run(dtape, job, kill_after=240):
    """Returns whether it was killed, and the seconds from its first note. A kill before that would test nothing."""
    with tempfile.NamedTemporaryFile() as log:
        arguments = list(map(str, job.arguments(dtape)))
        process = processes.Process(target=_run, args=(arguments, str(dtape.workdir), job.mirror, log.name))
        process.start()
        while process.is_alive() and not any(note in Path(log.name).read_text() for note in job.first_notes):
            time.sleep(0.005)
        started = time.monotonic()
        process.join(kill_after)
        process.kill()
        process.join()
        notes = Path(log.name).read_text()
    assert process.exitcode in (0, -signal.SIGKILL) and "damaged" not in notes, notes
    return process.exitcode != 0, time.monotonic() - started
