"""On a GPU, dtape gives what it gives on the CPU. Run these with `pytest -m cuda`."""

import numpy as np
import pytest
import torch
from helpers import NOISE, cheap, interrupt_after, projected, read_csv

from dtape_cli import api, assets
from dtape_cli.api import Adapter
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.projector import Projector
from dtape_cli.diffusion.settings import DDPM, PHOTO, Blur, Dda, Fast, Ilvr, Paper, Restore
from dtape_cli.method_names import METHODS
from dtape_cli.methods.registry import built_in

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

ON_GPU = ("--device", "cuda")
SAMPLERS = [Fast(), Restore(), Blur(), Ilvr(), Paper(start=400, steps=10), Dda(steps=10)]


def psnr(one, other):
    return 10 * np.log10(255**2 / max(1e-6, np.mean((one.astype(float) - other) ** 2)))


def agreement(one, other):
    return float((one.argmax(1) == other.argmax(1)).float().mean())


def adapter(model, method, device, **settings):
    sampler = "blur" if built_in(method).projections else None
    return Adapter(model, method, sampler=sampler, device=device, **settings)


@pytest.fixture(scope="module")
def noisy(sample):
    return corrupt(sample[0], "speckle_noise", 5)


@pytest.fixture
def own_images(tmp_path, noisy, sample):
    np.savez(tmp_path / "own.npz", images=noisy, labels=sample[1])
    return "--data", tmp_path / "own.npz", "--model", assets.EMBEDDED, "--batch-size", 50


@pytest.mark.parametrize("diffusion", [PHOTO, DDPM])
@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: sampler.name)
def test_projections_are_the_cpus(noisy, sampler, diffusion):
    exact = projected(Projector(diffusion, precision="fp32", device="cpu"), sampler, noisy[:4])
    for precision, least in (("fp32", 55), (None, 40)):
        found = projected(Projector(diffusion, precision=precision, device="cuda"), sampler, noisy[:4])
        assert psnr(found, exact) >= least, precision


def test_a_compiled_unet_gives_the_same_projections(noisy, tiny_diffusion):
    projector = Projector(str(tiny_diffusion), precision="fp16", device="cuda", batch_size=8)
    plain = projected(projector, Fast(), noisy[:12])
    projector.backend(Fast()).compile(Fast(), 12, True)
    assert psnr(projected(projector, Fast(), noisy[:12]), plain) >= 45


@pytest.mark.parametrize("method", METHODS)
def test_predictions_are_the_cpus(embedded, noisy, method):
    settings = {"augmentations": 0} if method == "cotta" else {}  # or it would answer from those alone
    on_cpu = adapter(embedded, method, "cpu", classifier_precision="fp32", **settings)
    on_gpu = adapter(embedded, method, "cuda", **settings)
    batches = to_tensor(noisy).split(100)
    found, expected = (torch.cat([one(x) for x in batches]) for one in (on_gpu, on_cpu))
    assert agreement(found, expected) >= 0.9  # augmentations draw other noise on each device


@pytest.mark.parametrize("method", METHODS)
def test_a_state_goes_on_exactly_and_opens_on_the_cpu(embedded, noisy, tmp_path, method):
    first, second, third = to_tensor(noisy, "cuda").split([80, 80, 40])
    one = adapter(embedded, method, "cuda")
    one(first)
    one.save(tmp_path / "a.state")
    other = adapter(embedded, method, "cuda").load(tmp_path / "a.state")
    on_cpu = adapter(embedded, method, "cpu").load(tmp_path / "a.state")
    expected = one(second)
    other(third, learn=False)
    assert torch.equal(other(second), expected)
    assert torch.equal(other(third), one(third))
    assert agreement(on_cpu(second), expected) >= 0.85


def test_large_images_get_the_cpus_answers(tiny_model, images):
    x = torch.nn.functional.interpolate(images[:64], 112)
    settings = {"size": 112, "lopsided": 9.0, "classifier_precision": "fp32", "precision": "fp32"}
    on_cpu, on_gpu = (Adapter(tiny_model.net, device=device, **settings) for device in ("cpu", "cuda"))
    for batch in (x, x, x, x[:1]):
        torch.testing.assert_close(on_gpu(batch), on_cpu(batch), atol=0.01, rtol=0)


def test_an_adapter_answers_on_the_callers_device_and_leaves_its_generator(embedded, noisy):
    one, x = Adapter(embedded, diffusion=PHOTO), to_tensor(noisy[:50])
    before = torch.cuda.get_rng_state()
    assert one.device.type == "cuda"
    assert [one(x).device.type, one(x.cuda()).device.type, one(x[:1]).device.type] == ["cpu", "cuda", "cpu"]
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert next(embedded.parameters()).device.type == "cpu"


@pytest.mark.parametrize("method", ["dtape", "dtape-plus", "roid"])
def test_an_interrupted_run_resumes_to_the_same_result(dtape, own_images, tmp_path, monkeypatch, method):
    command = ("adapt", *own_images, *cheap(method), *ON_GPU, "--predictions")
    dtape.sibling("other")(*command, tmp_path / "whole.csv")
    steps = interrupt_after(monkeypatch, Adapter, "step", 2)
    assert dtape.invoke(*command, tmp_path / "resumed.csv").exit_code == 130
    dtape(*command, tmp_path / "resumed.csv")
    assert len(steps) == 4
    assert read_csv(tmp_path / "resumed.csv") == read_csv(tmp_path / "whole.csv")


def test_a_state_file_moves_between_devices(dtape, own_images, tmp_path):
    command = ("adapt", *own_images, "--method", "tent", "--state", tmp_path / "camera.state")
    devices = enumerate(("cuda", "cpu", "cuda"))
    records = [dtape.json(*command, "--device", device, "--seed", seed) for seed, device in devices]
    assert ["continued" in record["label"] for record in records] == [False, True, True]


@pytest.mark.parametrize("method", ["bn", "dtape-plus"])
def test_a_saved_model_is_better_on_the_cpu_too(dtape, own_images, embedded, noisy, sample, tmp_path, method):
    dtape("adapt", *own_images, *cheap(method), *ON_GPU, "--save-model", tmp_path / "adapted.pt")
    saved = load_classifier(assets.EMBEDDED, weights=tmp_path / "adapted.pt").model
    errors = [(model(to_tensor(noisy)).argmax(1).numpy() != sample[1]).mean() for model in (saved, embedded)]
    assert errors[0] < errors[1] - 0.05


def test_a_model_trained_here_denoises_on_the_cpu(images, noisy, sample, tmp_path):
    api.train(images, tmp_path / "model", minutes=0.4, device="cuda")
    denoised = projected(Projector(str(tmp_path / "model"), device="cpu"), Fast(), noisy)
    assert psnr(denoised, sample[0]) > psnr(noisy, sample[0]) + 2


def test_the_cache_serves_either_device(dtape, benchmark_folder):
    data = ("--data", benchmark_folder, *NOISE)
    dtape("project", *data, *ON_GPU)
    dtape("adapt", *data, "--method", "dda", "--no-project", "--device", "cpu")
    assert len(dtape.projections()) == 40


def test_a_distance_is_the_cpus(dtape):
    command = ("adistance", "--data", assets.EMBEDDED, *NOISE, "--sampler", "blur")
    found, expected = (dtape.json(*command, "--device", device) for device in ("cuda", "cpu"))
    assert found["rows"][0] == pytest.approx(expected["rows"][0], abs=0.1)
