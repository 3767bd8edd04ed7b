"""`dtape train`, its models, and the embedded one."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import flip_bit, interrupt_after, projected
from PIL import Image

from dtape_cli import assets
from dtape_cli.api import Adapter, UserError, project, train
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.equalising import band_levels, stretch
from dtape_cli.diffusion.noise_level import NoiseLevel
from dtape_cli.diffusion.projector import Projector
from dtape_cli.diffusion.settings import Fast
from dtape_cli.diffusion.small import trainer, training
from dtape_cli.diffusion.small.examples import add_noise
from dtape_cli.diffusion.small.muon import orthogonalised


def stripes(count, seed=0):
    """Grey pictures of 20 pixels, unlike any photograph."""
    phases = np.random.default_rng(seed).uniform(0, 2 * np.pi, (count, 1, 1))
    return (128 + 100 * np.sin(phases + np.arange(20) * 1.3) * np.ones((20, 1))).astype(np.uint8)


def as_tensor(grey):
    return to_tensor(grey[..., None].repeat(3, 3))


def psnr(one, other):
    return float(-10 * (one - other).square().mean().log10())


def make_quick(monkeypatch, widths=(24, 24, 24)):
    """A narrow network, and a clock by which a step takes a second on any machine."""
    clock, step = [0.0], trainer.Trainer.step

    def timed_step(*arguments):
        clock[0] += 1
        return step(*arguments)

    monkeypatch.setattr(trainer.Trainer, "step", timed_step)
    monkeypatch.setattr(training, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setitem(trainer.PATCHES_A_STEP, "cpu", 1600)
    for module in (trainer, training):
        monkeypatch.setattr(module, "WIDTHS", list(widths))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        make_quick(monkeypatch)
        return train(as_tensor(stripes(200)), tmp_path_factory.mktemp("stripes"), minutes=2.5, device="cpu")


def test_it_learns_its_domain_within_the_time(trained):
    assert trained.seconds <= 150 and (trained.images, trained.held_out) == (184, 16)
    assert trained.scores[2].denoised_psnr > trained.scores[2].noisy_psnr + 8
    assert Image.open(trained.picture).height == 3 * 120
    clean = as_tensor(stripes(8, seed=1))
    noisy = (clean + 0.15 * torch.randn(8, 1, 20, 20, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
    assert psnr(project(noisy, diffusion=trained.folder), clean) > psnr(noisy, clean) + 4


def test_its_domain_is_what_images_are_pulled_toward(trained, tiny_model):
    x = as_tensor(stripes(20, seed=1))
    own, default = (Adapter(tiny_model.net, size=20, diffusion=name).method.views for name in (trained.folder, None))
    torch.testing.assert_close(own.typical_bands, band_levels(stretch(x)).mean(0), atol=0.3, rtol=0)
    assert psnr(own.unshrunk(1, x, []), stretch(x)) > psnr(default.unshrunk(1, x, []), stretch(x)) + 10


def test_every_sampler_works_within_its_noise_range(trained):
    x = as_tensor(stripes(2, seed=1))
    for sampler, settings in (("restore", {}), ("ilvr", {}), ("dda", {"steps": 10}), ("paper", {"start": 60})):
        assert psnr(project(x, sampler, diffusion=trained.folder, **settings), x) > 15, sampler
    with pytest.raises(UserError, match="Lower `start`"):
        project(x, "paper", diffusion=trained.folder)


def test_a_stopped_training_goes_on_to_the_same_model(dtape, monkeypatch, tmp_path):
    make_quick(monkeypatch)
    np.save(tmp_path / "x.npy", stripes(40))
    whole, stopped = (("train", tmp_path / "x.npy", tmp_path / name, "--minutes", 0.2) for name in ("a", "b"))
    assert dtape.json(*whole)["steps"] == 11
    interrupt_after(monkeypatch, trainer.Trainer, "step", 4)
    assert dtape.invoke(*stopped).exit_code == 130
    assert "has not finished" in dtape.error("project", "--diffusion", tmp_path / "b")
    assert "other images" in dtape.error(*stopped, "--seed", 1)
    assert "Resuming after step 4" in dtape(*stopped).stderr
    assert {p.name: p.read_bytes() for p in (tmp_path / "a").iterdir()} == {
        p.name: p.read_bytes() for p in (tmp_path / "b").iterdir()
    }
    assert "--force" in dtape.error(*whole)


def test_a_damaged_or_newer_model_is_named(dtape, monkeypatch, tmp_path):
    make_quick(monkeypatch)
    folder = train(as_tensor(stripes(8)), tmp_path / "model", minutes=0.01).folder
    job = ("project", "--limit", 1, "--diffusion", folder)
    flip_bit(folder / "denoiser.safetensors", 8)
    assert "is damaged" in dtape.error(*job)
    (folder / "denoiser.json").write_text(json.dumps({"format_version": 2}))
    assert "format version 2" in dtape.error(*job)


def test_the_network_is_told_the_noise_that_there_is(images):
    x0 = images * 2 - 1
    noisy, sigma = add_noise(x0, torch.Generator().manual_seed(0))
    ratios = (noisy - x0).sum(1).std((1, 2)) / 3**0.5 / sigma.flatten()
    assert ratios.min() > 0.5 and ratios.max() < 1.25 and ratios.median() == pytest.approx(1, abs=0.05)


def test_orthogonalising_keeps_the_directions_and_levels_their_sizes():
    matrix = torch.randn(40, 8, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 9)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(left.T @ orthogonalised(matrix) @ right.T, torch.eye(8), atol=0.35, rtol=0)


def test_noise_that_resizing_has_smoothed_is_found_and_removed(real_photos):
    clean = to_tensor(real_photos[0][:3])
    coarse = torch.randn(3, 3, 160, 160, generator=torch.Generator().manual_seed(0))
    noisy = (clean + 0.12 * torch.nn.functional.interpolate(coarse, 224, mode="bicubic")).clamp(0, 1)
    sigma = 2 * float((noisy - clean).std())
    assert NoiseLevel.of(2 * noisy - 1).grey.mean() < 0.6 * sigma
    assert 0.8 * sigma < NoiseLevel.of(2 * noisy - 1, with_grain=True).grey.mean() < 1.6 * sigma
    assert NoiseLevel.of(2 * clean - 1, with_grain=True).grey.mean() < 0.6 * sigma
    assert (project(noisy, level=0.01) - clean).square().mean() < 0.3 * (noisy - clean).square().mean()


def test_photo_is_small_and_denoises_photographs_of_any_size(real_photos):
    assert sum(path.stat().st_size for path in assets.PHOTO_MODEL.iterdir()) <= 8e6
    for side in (224, 75):
        clean = torch.nn.functional.interpolate(to_tensor(real_photos[0][:3]), side, mode="area")
        noisy = (clean + 0.15 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
        assert psnr(project(noisy), clean) > psnr(noisy, clean) + 6


def test_photo_in_bf16_is_near_fp32(sample):
    exact, coarse = (projected(Projector("photo", precision=name), Fast(), sample[0][:4]) for name in ("fp32", "bf16"))
    assert np.abs(exact.astype(int) - coarse).mean() < 0.5
