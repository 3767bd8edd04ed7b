"""The Python API, and the demo."""

import numpy as np
import pytest
import torch
from helpers import python_blocks, read_csv
from PIL import Image

from dtape_cli.api import Adapter, UserError, project
from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion import projector
from dtape_cli.diffusion.unet import backend, precision


def test_the_documented_example(sample):
    torch.manual_seed(0)
    exec(python_blocks("python.md")[0], names := {})
    clean, noisy, labels = names["clean"], names["noisy"], torch.from_numpy(sample[1][:20])
    assert (names["projected"] - clean).square().mean() < 0.3 * (noisy - clean).square().mean()
    assert (names["predictions"] == labels).sum() >= (names["model"](noisy).argmax(1) == labels).sum() + 8


def test_the_api_and_the_command_share_a_cache(dtape, tiny_diffusion, images):
    x, place = images[:5], {"diffusion": tiny_diffusion, "device": "cpu"}
    cached = project(x, workdir=dtape.workdir, **place)
    torch.testing.assert_close(project(x, **place), cached)
    assert set(dtape.projections().values()) == {
        (one * 255).round().byte().permute(1, 2, 0).numpy().tobytes() for one in cached
    }
    assert not torch.equal(project(x, projection_seed=1, **place), cached)


@pytest.mark.parametrize(("method", "count"), [("dtape", 10), ("dtape-plus", 100)])
def test_an_adapter_learns_resets_and_leaves_the_callers_things_alone(embedded, images, method, count):
    model, images = embedded.net, 0.4 + 0.2 * images[:count]
    weights, random_state = model.head.weight.clone(), torch.get_rng_state()
    with torch.inference_mode():
        adapter = Adapter(model, method, sampler="blur", device="cpu", lr=0.01, momentum=0.5)
        first, second = adapter(images.clone()), adapter(images.clone())
        adapter.reset()
    assert not torch.allclose(first, second)
    torch.testing.assert_close(adapter(images), first)
    assert torch.equal(model.head.weight, weights) and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("method", "precision"), [("tent", "fp32"), ("dtape-plus", "fp32"), ("dtape", "bf16")])
def test_the_callers_autocast_and_default_device_change_no_answer(tiny_model, images, method, precision):
    def answers():
        adapter = Adapter(tiny_model, method, diffusion="photo", classifier_precision=precision, lr=0.1)
        return [adapter(0.4 + 0.2 * x) for x in images[:96].split(32)]

    expected = answers()
    with torch.autocast("cpu"), torch.device("meta"):
        found = answers()
        assert torch.is_autocast_enabled("cpu") and torch.zeros(1).is_meta
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_another_default_dtype_is_named_as_the_cause(tiny_model, images):
    adapter = Adapter(tiny_model, "bn")
    torch.set_default_dtype(torch.float64)
    try:
        for call in (lambda: Adapter(tiny_model, "bn"), lambda: adapter(images), lambda: project(images)):
            with pytest.raises(UserError, match=r"default dtype is torch\.float64"):
                call()
    finally:
        torch.set_default_dtype(torch.float32)
    assert adapter.steps == 0


def test_the_callers_modes_change_no_projection(tiny_diffusion, images):
    settings = {"diffusion": tiny_diffusion, "device": "cpu", "steps": 2}
    with torch.inference_mode(), torch.autocast("cpu"):
        found = project(images[:2], "paper", **settings)
    assert torch.equal(found, project(images[:2], "paper", **settings))


@pytest.mark.parametrize("cached", [False, True])
def test_an_adapter_keeps_one_precision(tiny_model, tiny_diffusion, images, monkeypatch, tmp_path, cached):
    asked, prepare = [], backend.prepare
    monkeypatch.setattr(precision, "has_fast_int8", lambda _: False)
    monkeypatch.setattr(precision, "has_fast_bf16", lambda _: True)
    monkeypatch.setattr(backend, "prepare", lambda *given: asked.append(given[2]) or prepare(*given))
    projector._backend.cache_clear()
    place = {"diffusion": tiny_diffusion, "device": "cpu", "workdir": tmp_path if cached else None}
    adapter = Adapter(tiny_model.net, "dda", **place)
    for batch in images.split(100):
        adapter(batch)
    assert asked == ["bf16"]


@pytest.mark.parametrize("method", ["bn", "tent", "plus-direct"])
def test_an_adapter_predicts_as_the_command_does_on_small_batches(dtape, embedded, sample, tmp_path, method):
    pixels = corrupt(sample[0][:48], "speckle_noise", 5)
    np.save(tmp_path / "x.npy", pixels)
    job = ("--data", tmp_path / "x.npy", "--model", "embedded", "--method", method, "--no-shuffle", "--batch-size", 8)
    dtape("adapt", *job, "--predictions", tmp_path / "p.csv")
    adapter = Adapter(embedded, method, device="cpu")
    confidences = torch.cat([adapter(x).softmax(1).amax(1) for x in to_tensor(pixels).split(8)])
    expected = [float(row["confidence"]) for row in read_csv(tmp_path / "p.csv")]
    assert confidences.tolist() == pytest.approx(expected, abs=1e-3)


def test_a_sampler_for_a_method_without_projections_is_refused(embedded):
    with pytest.raises(UserError, match="uses no projections"):
        Adapter(embedded, "tent", sampler="blur")


def test_wrong_tensors_are_refused(images, tiny_diffusion):
    for wrong, words in (
        (images * 255, "outside"),
        (images.permute(0, 2, 3, 1), "shape"),
    ):
        with pytest.raises(UserError, match=words):
            project(wrong)
    with pytest.raises(UserError, match="32 pixels"):
        project(images[..., :16, :16], diffusion=tiny_diffusion)


def test_the_demo_compares_methods_and_saves_a_picture(dtape):
    result = dtape.json("demo", "--limit", 8)
    errors, _ = result["tables"]
    assert [row["method"] for row in errors["rows"]] == ["source", "bn", "dtape", "dtape-plus"]
    assert "generated, model-labelled" in errors["stream"]["data"]
    assert Image.open(result["picture"]).width > 320
