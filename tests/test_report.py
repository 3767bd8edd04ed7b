"""A-distance, tables and their formats, and `dtape reproduce`."""

import copy
import csv
import io
import json
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from helpers import NOISE, TWO
from scipy import stats

from dtape_cli.analysis.adistance import a_distance
from dtape_cli.analysis.paper import paper_figure
from dtape_cli.analysis.tables import build_tables
from dtape_cli.datasets.names import CORRUPTIONS
from dtape_cli.diffusion import samplers
from dtape_cli.experiment.records import read_records

HOSTILE = "=<script>x</script>|*a*_ $\\input{y}%&#^~[é猫]\x1b[2J"


@pytest.mark.parametrize("gap", [0, 1, 2, 8])
def test_a_distance_of_gaussians_with_known_overlap(gap):
    one, other = np.random.default_rng(0).normal(size=(2, 8000, 5))
    other[:, 0] += gap
    assert a_distance(one, other) == pytest.approx(2 * (1 - 2 * stats.norm.cdf(-gap / 2)), abs=0.06)


def test_twins_stay_on_one_side_of_the_split():
    """Split apart, a twin in the training half would teach the wrong answer, and hide this small, real shift."""
    rng = np.random.default_rng(0)
    pictures = rng.normal(size=(200, 400))
    assert a_distance(pictures, pictures) == 0
    assert a_distance(pictures, pictures + 0.1) > 0.9


def test_adistance_covers_what_the_cache_holds(dtape):
    assert "dtape project" in dtape.error("adistance")
    dtape("project", *NOISE, "--severity", 1, "--severity", 5, "--limit", 30)
    dtape("project", "--corruption", "fog", "--severity", 3, "--limit", 30)
    for on in ("features", "pixels"):
        rows = dtape.json("adistance", "--on", on)["rows"]
        assert [(row["corruption"], row["severity"]) for row in rows] == [("gaussian_noise", 5), ("fog", 3)]
    assert dtape.json("cache", "list")["recipes"][0]["images"] == 90
    assert [table["stream"]["count"] for table in dtape.json("report")["tables"]] == [30, 30]


def test_only_seeds_are_pooled(dtape, models):
    job = ("adapt", *TWO, "--limit", 40, "--batch-size", 10, "--shuffle", "--method", "bn")
    errors = [dtape.json(*job, "--seed", seed)["mean_error"] for seed in (0, 1, 2, 2)][:3]
    other_rows = [
        ("tent",),
        ("tent", "--lr", 0.1),
        ("dda",),
        ("dda", "--projection-seed", 1),
        ("dda", "--sampler", "blur"),
    ]
    for row in other_rows:
        dtape(*job[:-1], *row)
    other_tables = [
        ("--limit", 20),
        ("--batch-size", 20),
        ("--rounds", 2),
        ("--setting", "reset"),
        ("--severity", 4),
        ("--no-shuffle",),
        ("--model", f"{models}:tiny"),
    ]
    for change in other_tables:
        dtape(*job, *change)
    tables = dtape.json("report")["tables"]
    assert [len(table["rows"]) for table in tables] == [1 + len(other_rows)] + [1] * len(other_tables)
    pooled = tables[0]["rows"][0]
    assert pooled["seeds"] == [0, 1, 2] and np.std(errors) > 0
    assert pooled["cells"]["mean"]["mean"] == pytest.approx(np.mean(errors))
    assert pooled["cells"]["mean"]["spread"] == pytest.approx(np.std(errors, ddof=1))
    means = [row["cells"]["mean"] for row in tables[0]["rows"]]
    assert [cell["best"] for cell in means] == [cell["mean"] == min(c["mean"] for c in means) for cell in means]


@pytest.fixture
def record(dtape):
    dtape("adapt", *TWO, "--limit", 4)
    return read_records(dtape.workdir / "runs")[0]


def test_rows_with_like_names_are_told_apart(record):
    retrained = copy.deepcopy(record)
    retrained["projection"]["denoiser"] = "another"
    (table,) = build_tables([record, retrained])
    assert len({row.method for row in table.rows}) == 2


def test_the_papers_figure_is_comparable_only_in_its_set_up(record):
    assert paper_figure(record, "dtape") == (pytest.approx((19.29 + 12.15) / 2), False)
    record["stream"] |= {"official": True, "count": 10_000, "shifts": [[name, 5] for name in CORRUPTIONS]}
    record["classifier"]["name"] = "robustbench:Standard"
    record["projection"] |= {"label": "paper", "diffusion": "google/ddpm-cifar10-32"}
    assert paper_figure(record, "dtape") == (pytest.approx(14.50, abs=0.005), True)
    for part, change in [
        ("stream", {"official": False}),
        ("stream", {"count": 200}),
        ("stream", {"batch_size": 64}),
        ("classifier", {"name": "embedded"}),
        ("classifier", {"std": [0.2]}),
        ("projection", {"label": "fast"}),
    ]:
        assert not paper_figure(record | {part: record[part] | change}, "dtape").comparable
    assert paper_figure(record, "dtape(lr=0.1)") is None


@pytest.fixture
def hostile(dtape, record):
    record["method"]["label"] = record["stream"]["data"] = record["classifier"]["name"] = HOSTILE
    record["method"]["name"] = "mine"
    (dtape.workdir / "runs/hostile.json").write_text(json.dumps(record))
    dtape("adistance")
    return dtape


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_names_stay_text(hostile, tmp_path):
    from markdown_it import MarkdownIt

    shown = HOSTILE.replace("\x1b", " ")
    assert shown in hostile("report").stdout
    assert f"'{shown}" in [row["method"] for row in csv.DictReader(io.StringIO(hostile("report", "--csv").stdout))]
    rendered = Page(MarkdownIt().enable("table").render(hostile("report", "--markdown").stdout))
    assert f"\n{shown}\n" in rendered.text and not rendered.tags & {"script", "em"}
    hostile("report", "--html", tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    assert shown in page.text and "script" not in page.tags
    assert {source.partition(";")[0] for source in page.sources} == {"data:image/png", "data:image/svg+xml"}
    assert "--force" in hostile.error("report", "--html", tmp_path / "report.html")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(hostile, tmp_path):
    tables = hostile("report", "--latex").stdout
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "t.tex").write_text(f"{preamble}\n{tables}\\end{{document}}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_broken_records_do_not_stop_the_report(dtape, record, tmp_path):
    runs, good = dtape.workdir / "runs", dtape("report").stdout
    spoilt = {"cut": json.dumps(record)[:300], "list": "[]", "empty": "", "hollow": json.dumps(record | {"result": {}})}
    for name, text in spoilt.items():
        (runs / f"{name}.json").write_text(text)
    result = dtape("report")
    assert result.stdout == good
    assert all(f"{name}.json" in result.stderr for name in spoilt)
    shutil.rmtree(runs / "galleries")
    assert "gallery" in dtape("report", "--html", tmp_path / "page.html").stderr


def test_reproduce_makes_four_tables_and_skips_finished_runs(dtape, models):
    job = ("reproduce", *NOISE, "--limit", 4, "--model", f"{models}:tiny", "--shuffle")
    first = dtape(*job, "--json")
    assert first.stderr.index("roughly") < first.stderr.index("Run 1 of 15")
    second = dtape.json(*job, "--seeds", 2)
    assert (second["ran"], second["skipped"]) == (15, 15)
    assert [(t["title"][:7], len(t["rows"])) for t in second["tables"]] == [
        ("Table 1", 6),
        ("Table 2", 6),
        ("Table 3", 4),
        ("Table 4", 2),
    ]
    assert {tuple(row["seeds"]) for table in second["tables"] for row in table["rows"]} == {(0, 1)}


def test_faithful_gives_each_row_its_sampler(dtape, models, monkeypatch):
    schedule = samplers.schedule
    monkeypatch.setattr(samplers, "schedule", lambda *given: schedule(*given)[-1:])
    table = dtape.json("reproduce", *NOISE, "--limit", 4, "--model", f"{models}:tiny", "--faithful")["tables"][0]
    used = {row["method"]: row["sampler"].partition(",")[0] for row in table["rows"] if row["sampler"] != "none"}
    assert used == {"dda": "dda", "dtape": "paper"}
