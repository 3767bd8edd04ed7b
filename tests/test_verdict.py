"""The verdict, the labels that settle it, and the results that come with it."""

import csv
import json

import numpy as np
import pytest
from helpers import ROOT, interrupt_after, read_csv, save_pictures
from PIL import Image
from scipy import optimize, stats
from test_report import Page

from dtape_cli.api import Adapter
from dtape_cli.datasets.class_names import ClassNames
from dtape_cli.datasets.classes import UNLABELLED, Classes
from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.datasets.label_file import read_labels
from dtape_cli.datasets.names import CIFAR10_CLASSES
from dtape_cli.datasets.opening import open_source
from dtape_cli.errors import UserError
from dtape_cli.experiment.intervals import paired_interval
from dtape_cli.experiment.verdict import Comparison, verdict

NAMES = [f"{number:03}.png" for number in range(200)]


def said(result):
    return " ".join(result.stdout.split())


@pytest.mark.parametrize(("fixed", "broken", "count"), [(30, 5, 200), (6, 0, 40), (2, 9, 11), (0, 0, 50)])
def test_the_intervals_ends_are_where_the_score_test_rejects(fixed, broken, count):
    for change in set(paired_interval(fixed, broken, count)) - {-1.0, 1.0}:

        def surprise(rate, change=change):
            shares = np.clip([rate, rate + change, 1 - 2 * rate - change], 1e-300, 1)
            return -np.dot([fixed, broken, count - fixed - broken], np.log(shares))

        bounds = (max(0, -change), (1 - change) / 2)
        rate = optimize.minimize_scalar(surprise, bounds=bounds, method="bounded", options={"xatol": 1e-10}).x
        z = (abs(broken - fixed - count * change) - 1) / np.sqrt(count * (2 * rate + change - change**2))
        assert z == pytest.approx(stats.norm.ppf(0.975), abs=1e-3)


def simulated(rng, count, fixed, broken, both_wrong):
    kinds = rng.choice(4, count, p=[fixed, broken, both_wrong, 1 - fixed - broken - both_wrong])
    return np.array([1, 0, 1, 0])[kinds], np.array([0, 1, 2, 0])[kinds], np.zeros(count, int)


@pytest.mark.parametrize("rates", [(0.2, 0.02, 0.1), (0.05, 0.05, 0.1), (0.1, 0, 0), (0.01, 0.03, 0.3), (0.02, 0, 0)])
def test_intervals_cover_the_true_change_with_all_labels_and_with_forty(rates):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        frozen, adapted, labels = simulated(rng, 1000, *rates)
        whole = Comparison(frozen, adapted, labels)
        few = np.where(np.isin(np.arange(1000), whole.to_label()), labels, UNLABELLED)
        own, low, high = whole.change()
        _, sample_low, sample_high = Comparison(frozen, adapted, few).change()
        covered.append((low <= 100 * (rates[1] - rates[0]) <= high, sample_low - 1e-9 <= own <= sample_high + 1e-9))
        assert sample_high - sample_low < 75 * sum(rates) + 2
    assert np.mean(covered, 0).min() >= 0.94


@pytest.mark.parametrize(
    ("fixed", "broken", "says"),
    [(6, 0, "helps"), (5, 0, "no clear difference"), (3, 12, "hurts"), (0, 0, "no clear difference")],
)
def test_what_it_says_agrees_with_the_sign_test(fixed, broken, says):
    frozen, adapted = (np.repeat(kinds, [fixed, broken, 50]) for kinds in ([1, 0, 0], [0, 1, 0]))
    assert verdict(Comparison(frozen, adapted, 0 * frozen), Classes(None, {}, {}), 2)["says"] == says
    assert (says == "no clear difference") == (not fixed or stats.binomtest(fixed, fixed + broken).pvalue > 0.05)


@pytest.fixture
def noisy(tmp_path, sample):
    folder = save_pictures(tmp_path / "camera", corrupt(sample[0], "speckle_noise", 5), NAMES)
    return ("adapt", "--data", folder, "--model", "embedded", "--method", "plus-direct", "--option", "lr=0", "--force")


def fill_in(path, labels):
    rows = [(row["path"], CIFAR10_CLASSES[labels[int(row["path"][:3])]]) for row in read_csv(path)]
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([("Path", "Label"), *rows])


def test_forty_labels_turn_unknown_into_the_verdict_of_all(dtape, noisy, sample, tmp_path):
    sheet, predictions, labels = tmp_path / "sample.csv", tmp_path / "p.csv", sample[1]
    first = dtape(*noisy, "--to-label", sheet, "--predictions", predictions)
    assert "drifted far" in said(first) and "Verdict: unknown" in said(first) and "error" not in said(first)
    frozen, adapted = (
        np.array([int(row[key]) for row in read_csv(predictions)]) for key in ("frozen_prediction", "prediction")
    )
    asked = [int(row["path"][:3]) for row in read_csv(sheet)]
    assert len(asked) == 40 and (frozen != adapted)[asked].all()

    fill_in(sheet, labels)
    few = dtape.json(*noisy, "--labels", sheet)["verdict"]
    change = 100 * ((adapted != labels).mean() - (frozen != labels).mean())
    assert (few["says"], few["frozen_error"]) == ("helps", None) and few["interval"][0] < change < few["interval"][1]

    fill_in(predictions, labels)
    result = dtape.json(*noisy, "--labels", predictions, "--gallery")
    whole, source = result["verdict"], dtape.json(*noisy[:5], "--method", "source", "--labels", predictions)
    assert whole["frozen_error"] == pytest.approx(source["mean_error"]) and whole["change"] == pytest.approx(change)
    assert whole["fixed"] == ((adapted == labels) & (frozen != labels)).sum()
    assert whole["changed"] == pytest.approx(100 * (frozen != adapted).mean())

    dtape("report", "--html", tmp_path / "page.html")
    text = Page((tmp_path / "page.html").read_text()).text
    assert text.index("Verdict: adapting helps") < text.index("Fixed") < text.index("Error in %")
    assert "Verdict: unknown" not in text and "svg" not in (tmp_path / "page.html").read_text()


def test_clean_pictures_show_little_drift_and_shuffled_classes_are_suspected(dtape, sample, tmp_path):
    np.savez(tmp_path / "a.npz", images=sample[0], labels=(sample[1] + 1) % 10)
    text = said(dtape("adapt", "--data", tmp_path / "a.npz", "--model", "embedded", "--method", "plus-direct"))
    assert "close to what the model knows" in text and "kept your model as it is" in text
    assert "better than chance" in text and "--classes" in text


@pytest.fixture
def pets(tmp_path, sample):
    return open_source(
        save_pictures(tmp_path / "pets", sample[0][:3], ["day1/a.png", "day1/Bé.png", "day2/a.png"]), False
    )


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nday1/Bé.png,dog\nday2/a.png,cat\n",
        "\ufeffLABEL;Path;note\r\n;;\r\nDog;day1\\Bé.png;x, y\r\n\r\n CAT ;DAY2/A.PNG\r\n;day1/a.png\r\n",
        "My labels\n\npath\tlabel\nBe\u0301.png\t1.0\n/old/disk/pets/day2/a.png\tcat\nday2/a.png\t0\n",
        'sep=,\n"index", "label"\n0,1\n2,0\n',
    ],
)
def test_labels_as_spreadsheets_save_them(pets, tmp_path, text):
    (tmp_path / "l.csv").write_bytes(text.encode())
    labels = read_labels(tmp_path / "l.csv", pets, 3, ClassNames.listed(["cat", "dog", "eel"])).labels
    assert dict(zip(pets.paths(None), labels, strict=True)) == {"day1/Bé.png": 1, "day1/a.png": -1, "day2/a.png": 0}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("file,class\nday2/a.png,cat", "no header"),
        ("path,label\nday2/a.png,", "is empty"),
        ("path,label\nday2/a.png,cow", "Line 2.*'cow'"),
        ("path,label\nday2/a.png,3", "from 0 to 2"),
        ("path,label\na.png,cat", "fits 2 images"),
        ("path,label\nday2/a.png,cat\nday2/a.png,dog", "Line 3.*second"),
        ("path,label\nday3/c.png,cat", "match no picture"),
    ],
)
def test_unclear_labels_get_a_message(pets, tmp_path, text, words):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(UserError, match=words):
        read_labels(tmp_path / "l.csv", pets, 3, ClassNames.listed(["cat", "dog", "eel"]))


def test_labels_override_folders_and_stray_rows_are_named(dtape, pets, tmp_path):
    (tmp_path / "l.csv").write_text("path,label\nday2/a.png,ship\ngone.png,cat\n")
    job = ("--data", pets.name, "--model", "embedded", "--method", "bn", "--predictions", tmp_path / "p.csv")
    assert "line 3 ('gone.png')" in dtape("adapt", *job, "--labels", tmp_path / "l.csv").stderr
    assert [row["label"] for row in read_csv(tmp_path / "p.csv")] == ["", "", "8"]
    assert "your input" in dtape.error(
        "adapt", *job[:-1], tmp_path / "l.csv", "--labels", tmp_path / "l.csv", "--force"
    )


def test_top_k_gives_the_next_classes(dtape, embedded, images, sample, tmp_path):
    np.save(tmp_path / "x.npy", sample[0][:9])
    job = ("adapt", "--data", tmp_path / "x.npy", "--model", "embedded", "--method", "source")
    dtape(*job, "--top-k", 3, "--predictions", tmp_path / "p.csv")
    expected, rows = embedded(images[:9]).softmax(1).topk(3), read_csv(tmp_path / "p.csv")
    assert [row["class_name_3"] for row in rows] == [CIFAR10_CLASSES[one] for one in expected.indices[:, 2]]
    assert [float(row["confidence_2"]) for row in rows] == pytest.approx(expected.values[:, 1].tolist(), abs=1e-4)


def test_an_unreadable_frame_is_named_marked_and_changes_no_other(dtape, models, sample, tmp_path, monkeypatch):
    folder = save_pictures(tmp_path / "camera", sample[0][:40], NAMES[:40])
    job = ("adapt", "--data", folder, "--model", f"{models}:tiny", "--method", "dtape", "--no-shuffle", "--force")
    job += (
        "--batch-size",
        1,
        "--precision",
        "fp32",
        "--predictions",
        tmp_path / "p.csv",
        "--restored",
        tmp_path / "out",
    )
    dtape(*job)
    expected = read_csv(tmp_path / "p.csv")
    (folder / "003b.png").write_bytes((folder / "003.png").read_bytes()[:200])
    with monkeypatch.context() as stopping:
        interrupt_after(stopping, Adapter, "step", 9)
        dtape.invoke(*job)
    done = dtape(*job, "--save-model", tmp_path / "model", "--json")
    assert "003b.png" in done.stderr and "Resuming" in done.stderr
    assert json.loads(done.stdout)["verdict"]["unreadable"] == 1
    rows = read_csv(tmp_path / "p.csv")
    assert rows.pop(4) == {
        "path": "003b.png",
        "prediction": "",
        "confidence": "",
        "frozen_prediction": "",
        "note": "unreadable",
    }
    assert rows == [row | {"note": ""} for row in expected]
    assert len(list((tmp_path / "out").iterdir())) == 40 == len(dtape.projections())

    for name in NAMES[:5]:
        (folder / name).write_bytes(b"")
    assert "too many" in dtape.error(*job)


def test_restored_pictures_are_the_projections_and_replace_nothing(dtape, pets, tmp_path):
    job = ("adapt", "--data", pets.name, "--no-labels", "--model", "embedded", "--method", "dda")
    dtape(*job, "--restored", tmp_path / "out")
    assert Image.open(tmp_path / "out/day2/a.png.png").tobytes() in dtape.projections().values()
    assert "--force" in dtape.error(*job, "--restored", tmp_path / "out")
    assert not list(tmp_path.rglob(".*"))


def test_heic_is_read_upright():
    """The file holds 48 x 32 pixels, red on the left and blue on the right, and says to turn them clockwise."""
    (image,) = open_source(ROOT / "tests/fixtures/heic").read(None, np.arange(1), 8)
    assert image[0, 4].argmax() == 0 and image[-1, 4].argmax() == 2
