"""After SIGKILL at any moment, the same command ends with the uninterrupted result."""

import json
import os
import random
import shutil

import pytest
from helpers import NOISE, TWO, read_csv
from kills import Job, run

from dtape_cli import assets
from dtape_cli.adapter.state_file import STATE
from dtape_cli.diffusion.small.folder import CHECKPOINT, CONFIG, small_model_in
from dtape_cli.digests import file_digest
from dtape_cli.experiment.records import read_records

KILLS_EACH = int(os.environ.get("KILLS_EACH", "2"))
KILLS_A_WORKSPACE = 6  # at most


def visible_files(dtape):
    paths = (path for path in dtape.workdir.rglob("[!.]*") if path.is_file())
    return {str(path.relative_to(dtape.workdir)): file_digest(path) for path in paths}


def errors(dtape):
    runs = read_records(dtape.workdir / "runs")
    return sorted(json.dumps([r["method"].get("label"), r.get("batches"), r["result"].get("rows")]) for r in runs)


def predictions(dtape):
    return read_csv(dtape.workdir / "p.csv"), errors(dtape)


def state(dtape):
    adapter = STATE.read(dtape.workdir / "camera.state")["adapter"]
    return adapter["steps"], [tensor.tolist() for tensor in adapter["models"].values()], predictions(dtape)


def has_trained(dtape):
    folder = dtape.workdir / "model"
    return (folder / CONFIG).exists() and not (folder / CHECKPOINT).exists()


def trained(dtape):
    """Training follows the clock, so no two runs give the same weights."""
    model = small_model_in(dtape.workdir / "model")
    return sorted(path.name for path in model.folder.iterdir()), model.config.training["images"]


@pytest.fixture
def jobs(models, mirror):
    model, mirror.pause = ("--model", f"{models}:tiny"), 0.01
    adapt = ("adapt", *model, "--limit", 60, "--batch-size", 4, "--lr", 0.01)

    def predicting(dtape, *more):
        return *adapt, "--sampler", "blur", "--force", "--predictions", dtape.workdir / "p.csv", *more

    def carrying(dtape, corruption="fog"):
        return predicting(dtape, "--corruption", corruption, "--state", dtape.workdir / "camera.state")

    return {
        "project": Job(lambda _: ("project", "--limit", 12, "--precision", "fp32"), lambda d: d.projections()),
        "adapt": Job(lambda d: predicting(d, *TWO, "--option", "momentum=0.9"), predictions),
        "state": Job(carrying, state, prepare=lambda d: d(*carrying(d, "snow"))),
        "sweep": Job(lambda _: (*adapt, *NOISE, "--method", "tent", "--method", "roid", "--seeds", 2), errors),
        "train": Job(
            lambda d: ("train", assets.SAMPLE, d.workdir / "model", "--size", 8, "--minutes", 0.03),
            trained,
            ("Training on",),
            is_done=has_trained,
        ),
        "corrupt": Job(lambda d: ("corrupt", assets.SAMPLE, d.workdir / "out", "--severity", 5), visible_files),
        "fetch": Job(
            lambda _: ("fetch", "--mirror", mirror.url), visible_files, ("Downloading", "Found"), mirror.folder
        ),
        "reproduce": Job(lambda _: ("reproduce", *NOISE, "--limit", 8, *model), errors),
    }


@pytest.mark.parametrize("name", ["project", "adapt", "state", "sweep", "train", "corrupt", "fetch", "reproduce"])
def test_a_rerun_after_kills_gives_the_uninterrupted_result(dtape, jobs, name):
    job, rng = jobs[name], random.Random(name)

    def workspace(number):
        other = dtape.sibling(f"trial-{number}")
        job.prepare(other)
        return other

    first = workspace(0)
    _, seconds = run(first, job)
    expected, kills = job.result(first), 0
    for trial in range(1, 10 * KILLS_EACH):
        other, left = workspace(trial), seconds
        for _ in range(min(KILLS_A_WORKSPACE, KILLS_EACH - kills)):
            moment = rng.uniform(0, left)
            was_killed, _ = run(other, job, kill_after=moment)
            kills += was_killed
            is_done = not was_killed or job.is_done(other)
            if is_done:
                break
            left -= moment / 2  # roughly the work that remains
        if not is_done:
            assert not run(other, job)[0]
        assert job.result(other) == expected
        shutil.rmtree(other.workdir)
        if kills == KILLS_EACH:
            break
    print(f"{name}: {kills} kills in {trial} workspaces")
    assert kills == KILLS_EACH
