"""The page "Your own model and pictures", as written; and transformers' classifiers."""

import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import Command, python_blocks, read_csv, save_pictures
from PIL import Image
from test_train import make_quick

from dtape_cli.api import UserError
from dtape_cli.classifiers.loading import load_classifier

PAGE = "your-own.md"
CLASSES = ["red", "green", "blue"]


def coloured(count, seed, dimming=1.0):
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    pixels = rng.uniform(60, 160, (count, 1, 1, 1)) + rng.normal(0, 20, (count, 64, 64, 3))
    return (dimming * (pixels + 30 * np.eye(3)[labels, None, None])).clip(0, 255).astype(np.uint8), labels


def fit(net):
    """Only its statistics and its head."""
    pixels, labels = coloured(60, 0)
    x = (torch.from_numpy(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    head, net.fc = net.fc, torch.nn.Identity()
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([x.permute(0, 3, 1, 2)], net)
        features = net.eval()(x.permute(0, 3, 1, 2))
        head.weight.copy_(torch.stack([features[labels == label].mean(0) for label in range(3)]) - features.mean(0))
        head.bias.copy_(-head.weight @ features.mean(0))
    net.fc = head
    return net


def test_the_page_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    make_quick(monkeypatch)
    factory, service = python_blocks(PAGE)
    Path("my_net.py").write_text(factory)
    Path("classes.txt").write_text("\n".join(CLASSES))
    Path("work").mkdir()
    Path("work/dtape.toml").write_text(python_blocks(PAGE, "toml")[0])
    torch.manual_seed(0)
    torch.save(fit(runpy.run_path("my_net.py")["build"]()).state_dict(), "my_net.pt")
    for seed, (folder, count, dimming) in enumerate(
        [("clean", 9, 1), ("photos", 45, 0.3), ("monday", 33, 0.3), ("tuesday", 33, 0.3)]
    ):
        save_pictures(
            Path(folder), coloured(count, seed + 1, dimming)[0], [f"{number:02}.png" for number in range(count)]
        )

    dtape, verdicts = Command(tmp_path / "unused"), []
    for line in "".join(python_blocks(PAGE, "sh")).splitlines():
        shown = dtape(*shlex.split(line.replace("--minutes 10", "--minutes 0.5"))[1:]).stdout
        verdicts += [row for row in shown.splitlines() if row.startswith("Verdict")]
        if "--to-label sample.csv" in line:
            rows = [f"{row['path']},{CLASSES[int(row['path'][:2]) % 3]}" for row in read_csv(Path("sample.csv"))]
            Path("sample.csv").write_text("\n".join(["path,label", *rows]))
    assert verdicts[:2] == ["Verdict: unknown.", "Verdict: adapting helps."]

    exec(service, names := {})
    del sys.modules["my_net"]
    assert names["adapter"].steps == 3 and np.mean(names["classes"] == np.arange(33) % 3) > 0.9
    assert names["look_at"]("monday/01.png") == 1


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_a_transformers_model_gets_what_its_own_processor_gives(dtape, real_photos, tmp_path, name):
    pictures = [Image.fromarray(pixels).resize((300, 260)) for pixels in real_photos[0][:2]]
    folder = save_pictures(tmp_path / "photos", map(np.asarray, pictures), ["a.png", "b.png"])
    dtape("adapt", "--data", folder, "--model", f"hf:{name}", "--method", "source", "--predictions", tmp_path / "p.csv")
    for row, (best, *_) in zip(
        read_csv(tmp_path / "p.csv"), transformers.pipeline("image-classification", name)(pictures), strict=True
    ):
        assert best["label"].startswith(row["class_name"])
        assert float(row["confidence"]) == pytest.approx(best["score"], abs=0.01)


@pytest.fixture
def finetuned(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(CLASSES))
    )
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "mine")
    return tmp_path / "mine"


def test_a_saved_model_loads_back_in_transformers(dtape, finetuned, tmp_path):
    pixels, _ = coloured(40, 0)
    np.save(tmp_path / "x.npy", pixels)
    job = ("adapt", "--data", tmp_path / "x.npy", "--model", f"hf:{finetuned}", "--method", "bn")
    assert "preprocessor_config.json" in dtape.error(*job)
    transformers.ViTImageProcessor(size={"height": 48, "width": 48}).save_pretrained(finetuned)
    assert "your input" in dtape.error(*job, "--save-model", finetuned, "--force")
    dtape(*job, "--predictions", tmp_path / "p.csv")  # by these labels, the adapted model is the better
    rows = [f"{row['index']},{row['class_name']}" for row in read_csv(tmp_path / "p.csv")]
    (tmp_path / "l.csv").write_text("\n".join(["index,label", *rows]))
    result = dtape.json(*job, "--labels", tmp_path / "l.csv", "--save-model", tmp_path / "adapted")
    assert (result["classifier"], result["saved_model"]["weights"]) == ("hf:mine", "adapted")

    answers = transformers.pipeline("image-classification", str(tmp_path / "adapted"))(
        list(map(Image.fromarray, pixels))
    )
    expected = [float(row["confidence"]) for row in read_csv(tmp_path / "p.csv")]
    assert [best["score"] for best, *_ in answers] == pytest.approx(expected, abs=2e-3)


def test_a_backbone_without_a_trained_head_is_refused(finetuned):
    transformers.ResNetModel.from_pretrained(finetuned).save_pretrained(finetuned.with_name("backbone"))
    with pytest.raises(UserError, match="no weights for classifier"):
        load_classifier(f"hf:{finetuned.with_name('backbone')}")
