"""Tables to publish: further measures, paired intervals, and choosing and naming rows."""

import json
import re

import numpy as np
import pytest
from helpers import TWO, read_csv, save_pictures
from scipy import stats

from dtape_cli.analysis.figures import chart, colour_of
from dtape_cli.analysis.pairing import Sample, difference
from dtape_cli.analysis.tables import build_tables
from dtape_cli.experiment.measures import calibration_error, mean_corruption_error
from dtape_cli.experiment.records import read_records, record_name

JOB = ("adapt", *TWO, "--limit", 100, "--batch-size", 50)


def test_calibration_error_by_hand():
    confidences, is_wrong = np.float32([0.9, 0.9, 0.3, 1]), np.array([False, True, False, False])
    assert calibration_error(confidences, is_wrong) == pytest.approx(100 * (2 * 0.4 + 0.7) / 4)


def test_measures_are_those_of_the_predictions(dtape, tmp_path):
    job = ("adapt", "--corruption", "fog", "--limit", 60, "--method", "bn", "--top-k", 10)
    (segment,) = dtape.json(*job, "--predictions", tmp_path / "all.csv")["segments"]
    ranks = ["", *(f"_{rank}" for rank in range(2, 11))]
    rows = read_csv(tmp_path / "all.csv")
    likelihoods = [float(row[f"confidence{n}"]) for row in rows for n in ranks if row[f"prediction{n}"] == row["label"]]
    assert len(likelihoods) == 60 and segment["nll"] == pytest.approx(-np.log(likelihoods).mean(), abs=0.02)
    confidences = np.array([float(row["confidence"]) for row in rows])
    gaps = confidences - [row["prediction"] == row["label"] for row in rows]
    by_bin = stats.binned_statistic(confidences, gaps, "sum", 15, (0, 1)).statistic
    assert segment["ece"] == pytest.approx(100 * np.abs(by_bin).sum() / 60, abs=0.05)


def test_mce_is_relative_to_alexnet_and_needs_every_severity():
    def segments(name, errors):
        return [{"corruption": name, "severity": level, "error": error} for level, error in errors]

    fog = segments("fog", [(level, 81.9324) for level in range(1, 6)])
    ramp = segments("jpeg_compression", [(1, 0), (2, 0), (3, 0), (4, 0), (5, 60.65), (4, 0), (3, 0), (2, 0), (1, 0)])
    assert mean_corruption_error(fog + ramp) == pytest.approx((100 + 20) / 2)
    assert mean_corruption_error(fog[1:]) is None


@pytest.mark.parametrize(("side", "has_mce"), [(224, True), (64, False)])
def test_only_imagenet_c_gets_an_mce(dtape, tmp_path, side, has_mce):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build(): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))"
    )
    names = [f"fog/{level}/{wnid}/a.png" for level in range(1, 6) for wnid in ("n01440764", "n01443537")]
    data = save_pictures(tmp_path / "set", np.zeros((10, side, side, 3), np.uint8), names)
    model = ("--model", f"{tmp_path / 'net.py'}:build", "--size", side)
    dtape("adapt", "--data", data, *model, "--method", "source", "--setting", "gradual")
    (row,) = dtape.json("report")["tables"][0]["rows"]
    assert row["paper"] is None and ("mCE" in row["measures"]) == has_mce
    assert not has_mce or row["measures"]["mCE"]["mean"] == pytest.approx(100 * row["cells"]["mean"]["mean"] / 81.9324)


def test_the_interval_is_that_of_resampling_pictures():
    """Some pictures suit one method in every corruption, so counting each showing alone would be too sure."""
    rng = np.random.default_rng(0)
    one, other = rng.random((2, 15, 500)) < rng.beta(0.5, 0.5, (2, 1, 500))
    found = difference(*(Sample(wrong.sum(0), 15, 1, None) for wrong in (one, other)))
    gaps = 100 * (one.astype(int) - other)
    by_picture = stats.bootstrap([gaps.mean(0)], np.mean, rng=rng).confidence_interval
    assert (found.low, found.high) == pytest.approx(by_picture, abs=0.25)
    assert found.high - found.low > 2 * 2 * 1.96 * stats.sem(gaps, axis=None)


def test_seeds_that_disagree_widen_the_interval():
    mistakes = np.tile([1, 1, 2], 10_000)
    found = difference(Sample(mistakes, 3, 3, 10.0), Sample(mistakes * 0, 1, 1, None))
    assert (found.low, found.high) == pytest.approx(stats.t.interval(0.95, 2, found.mean, 10 / 3**0.5), abs=0.05)


@pytest.fixture
def compared(dtape):
    dtape(*JOB, "--method", "source", "--method", "bn", "--method", "tent")
    return dtape


def test_bold_marks_what_cannot_be_told_from_the_best(compared):
    (table,) = compared.json("report", "--against", "source")["tables"]
    source, bn, _ = table["rows"]
    marks = [row["cells"]["mean"]["best"] or row["cells"]["mean"]["tied"] for row in table["rows"]]
    assert marks == [False, True, True] and source["difference"] is None
    gap = bn["cells"]["mean"]["mean"] - source["cells"]["mean"]["mean"]
    assert bn["difference"]["low"] < bn["difference"]["mean"] == pytest.approx(gap) and bn["difference"]["high"] < 0
    for form in ((), ("--markdown",), ("--latex",)):
        assert f"{gap:+.1f} " in compared("report", "--against", "source", *form).stdout
    assert "difference low" in compared("report", "--against", "source", "--csv").stdout


def test_rows_are_chosen_and_named(compared):
    compared(*JOB, "--method", "tent", "--lr", 0.1, "--setting", "reset")

    def rows(*options):
        return [[row["method"] for row in table["rows"]] for table in compared.json("report", *options)["tables"]]

    assert rows("--method", "tent", "--method", "bn") == [["bn", "tent"], ["tent(lr=0.1)"]]
    assert rows("--setting", "reset", "--model", "EMBED", "--name", "tent(lr=0.1)=TENT, fast") == [["TENT, fast"]]
    assert "None of the 4 runs" in compared.error("report", "--data", "ImageNet")
    assert "Did you mean 'tent'" in compared.error("report", "--against", "tnt")
    assert "ROW=NAME" in compared.error("report", "--name", "tent")


def test_latex_has_labels_and_no_hashes_or_timings(compared):
    compared(*JOB, "--method", "bn", "--limit", 20)
    latex = compared("report", "--latex").stdout
    assert len(set(re.findall(r"\\label\{tab:[a-z0-9-]+\}", latex))) == 2
    digest = compared.json("report")["tables"][0]["stream"]["digest"][:6]
    assert digest in compared("report", "--markdown").stdout and digest not in latex and "seconds" not in latex


def test_charts_are_saved_and_a_method_keeps_its_colour(compared, tmp_path):
    compared("report", "--charts", tmp_path / "charts")
    (file,) = (tmp_path / "charts").iterdir()
    assert file.read_bytes().startswith(b"%PDF") and file.stem in compared("report", "--latex").stdout
    assert "--force" in compared.error("report", "--charts", tmp_path / "charts")
    records = read_records(compared.workdir / "runs")
    for some in (records, [record for record in records if record["method"]["name"] == "tent"]):
        assert colour_of("tent").encode() in chart(*build_tables(some), "svg")
    assert len({colour_of(name) for name in ("tent", "bn", "mine.py:A", "mine.py:B")}) == 4


def test_older_records_appear_without_the_new_columns(compared):
    (path,) = compared.workdir.glob("runs/tent-*.json")
    record = json.loads(path.read_text())
    del record["wrong"], record["method"]["options"]["optimiser"]
    for segment in record["result"]["segments"]:
        del segment["ece"], segment["nll"]
    assert record_name(record) == path.stem
    path.write_text(json.dumps(record))
    _, bn, tent = compared.json("report", "--against", "source")["tables"][0]["rows"]
    assert bn["difference"] and bn["measures"]["ECE"]["mean"] > 0
    assert tent["cells"]["mean"]["mean"] > 0 and tent["difference"] is tent["measures"]["ECE"]["mean"] is None
