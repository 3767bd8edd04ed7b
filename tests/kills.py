"""Kill dtape at seeded random moments, and check that a rerun ends with the uninterrupted result.

The test suite makes a few kills. For many: KILLS_EACH=20 pytest tests/test_faults.py -k kill -s
"""

import signal
import time

from helpers import finish

EAGER_SAVING = {"DTAPE_SAVE_SECONDS": "0.02"}


def start_working(dtape, job, **options):
    """Start the job, and wait for its first note: a kill before that would only interrupt Python's imports."""
    process = dtape.start(*job.arguments(dtape), env=EAGER_SAVING | job.env, launcher=job.launcher, **options)
    while (line := process.stderr.readline()) and not line.startswith(job.first_notes):
        pass
    return process


def uninterrupted(dtape, job):
    """The result, and the seconds from the first note to the end."""
    process, started = start_working(dtape, job), time.monotonic()
    done = finish(process)
    assert done.returncode == 0, done.stderr
    return job.result(dtape), time.monotonic() - started


def kill_then_finish(dtape, job, moments):
    """Returns how many of the kills met a running process."""
    kills = 0
    for moment in moments:
        process = start_working(dtape, job)
        time.sleep(moment)
        process.kill()
        done = finish(process)
        assert done.returncode in (0, -signal.SIGKILL), done.stderr
        assert "damaged" not in done.stderr
        kills += done.returncode != 0
    done = dtape.spawn(*job.arguments(dtape), env=job.env, launcher=job.launcher)
    assert done.returncode == 0 and "damaged" not in done.stderr, done.stderr
    return kills
