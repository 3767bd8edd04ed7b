"""What the terminal shows."""

import os
import re
import subprocess

import numpy as np
import pytest

from dtape_cli.cli.options import GROUPS

FEW = ("adapt", "--limit", 2, "--batch-size", 2)


def on_a_terminal(dtape, *arguments, **env):
    ours, theirs = os.openpty()
    process = dtape.start(
        *arguments, stdout=theirs, stderr=subprocess.DEVNULL, env={"TERM": "xterm", "NO_COLOR": ""} | env
    )
    os.close(theirs)
    process.wait()
    return os.read(ours, 10**6).decode()


def test_a_wide_table_fits_with_its_mean_and_without_clutter(dtape):
    plain = dtape(*FEW, "--method", "source").stdout
    assert not re.search(r"[0-9a-f]{6}|seeds|segment|none", plain.replace("embedded", ""))
    for method in ("bn", "tent", "roid", "bn-ensemble"):
        dtape(*FEW, "--method", method, *(("--sampler", "blur") if method == "bn-ensemble" else ()))
    lines = dtape("report").stdout.splitlines()
    assert max(map(len, lines)) <= 80
    (mean,) = [line for line in lines if line.startswith("mean")]
    errors = [row["cells"]["mean"]["mean"] for row in dtape.json("report")["tables"][0]["rows"]]
    assert mean.replace("*", "").split()[1:] == [f"{error:.1f}" for error in errors]
    assert f"{min(errors):.1f}*" in mean

    assert f"\x1b[1m{min(errors):.1f}" in re.sub(r"\x1b\[1m +", "\x1b[1m", on_a_terminal(dtape, "report"))
    assert "\x1b" not in on_a_terminal(dtape, "report", NO_COLOR="1")


def test_names_are_never_markup(dtape, sample, tmp_path):
    name = "[bold]:cat:[red]"
    np.savez(tmp_path / f"{name}.npz", images=sample[0][:4], labels=sample[1][:4])
    dtape("adapt", "--data", tmp_path / f"{name}.npz", "--model", "embedded", "--method", "bn")
    assert name in on_a_terminal(dtape, "report")


@pytest.mark.parametrize("verb", ["adapt", "project", "train", "fetch", "cache prune"])
def test_help_fits_and_ends_in_examples(dtape, verb):
    lines = dtape(*verb.split(), "--help").stdout.splitlines()
    assert max(map(len, lines)) <= 80 and any(line.startswith(f"  dtape {verb}") for line in lines[-6:])


def test_all_of_adapts_options_have_a_group_and_help_needs_no_numpy(dtape):
    done = dtape.spawn("adapt", "--help", launcher=("-X", "importtime", "-m", "dtape_cli"))
    assert [line for line in done.stdout.splitlines() if line in ("Options", *GROUPS)] == list(GROUPS)
    assert "rich" in done.stderr and "numpy" not in done.stderr
