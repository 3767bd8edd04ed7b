"""The mathematics of projection, against diffusers, finite differences and SciPy."""

import numpy as np
import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, DPMSolverMultistepScheduler, UNet2DModel
from helpers import projected, save_tiny_diffusion
from scipy import ndimage, stats
from torch.nn import functional as F

from dtape_cli.api import project
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion import samplers
from dtape_cli.diffusion.denoiser import Denoiser
from dtape_cli.diffusion.lowpass import lowpass
from dtape_cli.diffusion.noise import GOLDEN, Noise, splitmix64
from dtape_cli.diffusion.noise_level import colour_noise, grey_noise
from dtape_cli.diffusion.projector import Projector
from dtape_cli.diffusion.settings import Blur, Dda, Fast, Ilvr, Paper, Restore
from dtape_cli.diffusion.unet.checkpoint import obtain_checkpoint
from dtape_cli.diffusion.unet.denoiser import UNetDenoiser, load_schedule, load_unet

CPU = torch.device("cpu")
SCHEDULES = [
    {"variance_type": "fixed_large"},
    {"prediction_type": "sample", "thresholding": True, "sample_max_value": 3, "dynamic_thresholding_ratio": 0.9},
    {"variance_type": "fixed_small", "prediction_type": "v_prediction", "beta_schedule": "squaredcos_cap_v2"},
    {"prediction_type": "sample", "clip_sample": False, "num_train_timesteps": 600},
]


def resize_lowpass(x, scale):
    return F.interpolate(F.interpolate(x, 32 // scale, mode="bicubic", antialias=True), 32, mode="bicubic")


@pytest.fixture(scope="module", params=SCHEDULES, ids=["epsilon", "thresholded", "v", "sample"])
def pair(request, tmp_path_factory):
    """Our denoiser, and the same model as plain diffusers objects."""
    folder = save_tiny_diffusion(tmp_path_factory.mktemp("model"), scheduler=request.param)
    checkpoint = obtain_checkpoint(str(folder))
    ours = UNetDenoiser(load_unet(checkpoint), load_schedule(checkpoint), checkpoint.scheduler, CPU)
    unet = UNet2DModel.from_pretrained(folder / "unet").requires_grad_(False)
    return ours, unet, DDPMScheduler.from_pretrained(folder / "scheduler")


def seeded(number):
    return torch.Generator().manual_seed(number)


def draw(number):
    return torch.randn(2, 3, 32, 32, generator=seeded(number))


def diffusers_steps(unet, scheduler, x0, timesteps, correct):
    if timesteps[0] >= len(timesteps):  # on a stride, only the posterior's variance is right
        scheduler = DDPMScheduler.from_config(scheduler.config, variance_type="fixed_small")
    scheduler.set_timesteps(timesteps=timesteps)
    x = scheduler.add_noise(x0, draw(0), torch.tensor(timesteps[0]))
    for t, after in zip(timesteps, [*timesteps[1:], None], strict=True):
        x = x.detach().requires_grad_()
        step = scheduler.step(unet(x, t).sample, t, x, generator=seeded(2 * t + 1))
        x = correct(x, step, t, after)
    return x.detach()


@pytest.mark.parametrize(
    ("settings", "net_step", "power"),
    [
        (Paper(start=3, steps=4), 0.1, 1),
        (Paper(start=300, steps=4, scale=2, guidance=0.01, alpha=0.5, norm="squared"), 0.005, 2),
        (Dda(start=60, steps=4), 3, 1),
    ],
)
def test_guided_samplers_match_diffusers(pair, images, settings, net_step, power):
    ours, unet, scheduler = pair
    x0 = images[:2] * 2 - 1

    def guide(x, step, t, after):
        difference = resize_lowpass(x0, settings.scale) - resize_lowpass(step.pred_original_sample, settings.scale)
        (gradient,) = torch.autograd.grad((difference.flatten(1).norm(dim=1) ** power).sum(), x)
        return step.prev_sample - net_step * gradient

    expected = diffusers_steps(unet, scheduler, x0, [settings.start * n // 3 for n in (3, 2, 1, 0)], guide)
    torch.testing.assert_close(samplers.FUNCTIONS[settings.name](ours, x0, draw, settings), expected, atol=2e-3, rtol=0)


def test_ilvr_matches_diffusers_on_an_image_without_noise(pair):
    ours, unet, scheduler = pair
    x0 = torch.linspace(-0.5, 0.5, 32).expand(2, 3, 32, 32)

    def blend(x, step, t, after):
        reference = x0 if after is None else scheduler.add_noise(x0, draw(2 * t + 2), torch.tensor(after))
        refined = step.prev_sample - resize_lowpass(step.prev_sample, 4) + resize_lowpass(reference, 4)
        return 0.7 * refined + 0.3 * step.prev_sample

    expected = diffusers_steps(unet, scheduler, x0, [90, 60, 30, 0], blend)
    torch.testing.assert_close(samplers.ilvr(ours, x0, draw, Ilvr(90, 4, 4, 0.7)), expected, atol=1e-3, rtol=0)


def test_fast_matches_diffusers_on_an_image_without_noise(pair):
    ours, unet, scheduler = pair
    x0 = torch.linspace(-0.5, 0.5, 32).expand(2, 3, 32, 32)
    signal = scheduler.alphas_cumprod
    t = int((((1 - signal) / signal).sqrt() - 0.33).abs().argmin())
    x = signal[t].sqrt() * (x0 + 0.22 * draw(0))
    scheduler.set_timesteps(len(signal))
    estimate = scheduler.step(unet(x, t).sample, t, x).pred_original_sample
    expected = estimate + 0.9 * (resize_lowpass(x0, 4) - resize_lowpass(estimate, 4))
    torch.testing.assert_close(samplers.fast(ours, x0, draw, Fast(overshoot=1.5)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(2, 3, 32, 32), (2, 1, 32, 32)], ids=["colour", "grey"])
def test_fast_hands_the_unet_noise_that_is_alike_in_every_direction(shape):
    seen = []

    class Watching(Denoiser):
        def __call__(self, x, sigma):
            seen.append(x)
            return x

    x0 = 0.1 * torch.randn(shape, generator=seeded(9)).expand(2, 3, 32, 32)
    samplers.fast(Watching(), x0, draw, Fast())
    covariance = seen[0].transpose(0, 1).flatten(1).cov()
    torch.testing.assert_close(covariance / 0.22**2, torch.eye(3), atol=0.12, rtol=0)


@pytest.mark.parametrize(("scale", "norm", "power"), [(1, "l2", 1), (4, "squared", 2)])
def test_guidance_gradient_matches_finite_differences(tiny_diffusion, images, scale, norm, power):
    checkpoint = obtain_checkpoint(str(tiny_diffusion))
    model = UNetDenoiser(load_unet(checkpoint).double(), load_schedule(checkpoint).double(), checkpoint.scheduler, CPU)
    x, target, direction = 0.3 * draw(1).double(), lowpass(images[:2].double() * 2 - 1, scale), draw(2).double()

    sigma = model.sigmas[200].expand(2, 1, 1, 1)
    signal = load_schedule(checkpoint)[200].double().sqrt()

    def distance(x):
        return (target - lowpass(model(x / signal, sigma), scale)).flatten(1).norm(dim=1) ** power

    slope = (distance(x + 1e-6 * direction) - distance(x - 1e-6 * direction)) / 2e-6
    gradient = samplers.guidance(model, x / signal, sigma, target, scale, norm)[1]
    torch.testing.assert_close((gradient * direction).sum((1, 2, 3)), slope, rtol=1e-4, atol=0)


def test_blur_matches_scipy(images):
    expected = ndimage.gaussian_filter(images[:2].numpy(), 0.9, radius=2, axes=(2, 3), mode="mirror")
    np.testing.assert_allclose(samplers.blur(None, images[:2], draw, Blur()), expected, atol=1e-5)


@pytest.mark.parametrize(
    "settings", [Fast(), Restore(), Paper(start=200, steps=5), Ilvr(steps=3), Dda(steps=3)], ids=str
)
def test_projections_agree_at_any_batch_size_and_order(tiny_diffusion, sample, settings):
    def project(pixels, batch_size):
        return projected(Projector(str(tiny_diffusion), 0, "fp32", "cpu", batch_size=batch_size), settings, pixels)

    whole = project(sample[0][:7], 7).astype(int)
    assert np.abs(whole - sample[0][:7]).mean() > 2
    assert np.abs(whole - project(sample[0][:7], 1)).max() <= 1
    assert np.abs(whole - project(sample[0][:7][::-1], 3)[::-1]).max() <= 1


@pytest.fixture(scope="module")
def on_the_ddpm(real_ddpm):
    return lambda settings, x: projected(Projector(precision="fp32", device="cpu"), settings, x)


def psnr(one, other):
    return 10 * np.log10(255**2 / np.mean((one.astype(float) - other) ** 2))


@pytest.mark.parametrize(
    ("settings", "least_psnr"),
    [
        (Fast(), 28),
        (Restore(), 19),  # it stretches the contrast too
        (Ilvr(), 27),
        (Dda(steps=10), 15),  # it keeps the low frequencies alone
        (Paper(start=70, steps=4), 26),
        (Paper(start=20), 30),
        (Blur(), 23),
    ],
    ids=str,
)
def test_every_sampler_keeps_a_clean_image_and_leaves_no_noise_on_the_ddpm(on_the_ddpm, sample, settings, least_psnr):
    clean = sample[0][:2]
    projected = on_the_ddpm(settings, clean)
    assert psnr(projected, clean) > least_psnr
    assert colour_noise(to_tensor(projected) * 2 - 1).max() < 0.015


@pytest.mark.parametrize("settings", [Fast(), Ilvr()], ids=str)
@pytest.mark.parametrize(("grey_levels", "least_psnr"), [(25, 26), (50, 22)])
def test_noise_that_is_already_there_is_removed(on_the_ddpm, sample, settings, grey_levels, least_psnr):
    clean = sample[0][:3]
    noisy = (clean + np.random.default_rng(0).normal(0, grey_levels, clean.shape)).clip(0, 255).astype(np.uint8)
    assert psnr(on_the_ddpm(settings, noisy), clean) > least_psnr


def test_restore_keeps_the_tint_of_a_faint_picture(on_the_ddpm, sample):
    faint = (0.1 * sample[0][:3] + (150, 140, 110)).astype(np.uint8)
    restored = on_the_ddpm(Restore(), faint).astype(float)
    assert np.ptp(restored.mean((1, 2)), axis=1).max() < 60
    assert restored.mean(3).std((1, 2)).min() > 5 * faint.mean(3).std((1, 2)).min()


def test_only_samplers_whose_output_changed_since_the_first_release_have_a_new_version():
    assert [sampler.version for sampler in (Fast(), Blur(), Paper())] == [1, 1, 1]
    assert [sampler.version for sampler in (Restore(), Ilvr(), Dda(), Paper(steps=100))] == [2, 2, 2, 2]


def test_an_unknown_prediction_type_is_refused(dtape, tmp_path):
    folder = save_tiny_diffusion(tmp_path / "flow", scheduler={"prediction_type": "flow"})
    assert "prediction_type 'flow'" in dtape.error("project", "--limit", 1, "--diffusion", folder)


@pytest.mark.parametrize("saving", [{"max_shard_size": "20KB"}, {"variant": "fp16"}])
def test_folders_as_diffusers_saves_them_project_alike(tiny_diffusion, tmp_path, images, saving):
    pipeline = DDPMPipeline.from_pretrained(tiny_diffusion)
    pipeline.scheduler = DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    pipeline.save_pretrained(tmp_path, **saving)
    expected = project(images[:2], diffusion=tiny_diffusion, device="cpu")
    torch.testing.assert_close(project(images[:2], diffusion=tmp_path, device="cpu"), expected)


def test_noise_is_splitmix64_and_standard_normal():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # for the seed 1234567
    assert [value % 2**64 for value in splitmix64(1234567 + torch.arange(1, 4) * GOLDEN).tolist()] == published
    like = torch.empty(2, 3, 64, 64)
    noise, reseeded = Noise([b"a", b"b"], 0, like), Noise([b"a", b"b"], 1, like)
    draws = torch.cat([noise(0), noise(1), reseeded(0)]).flatten(1)
    assert stats.kstest(draws.flatten(), "norm").pvalue > 0.01
    assert (draws.corrcoef() - torch.eye(6)).abs().max() < 0.04


def test_noise_estimates_find_known_noise(images):
    x = images[:50] * 2 - 1
    noise = 0.2 * torch.randn(x.shape, generator=seeded(0))
    assert colour_noise(x).median() < 0.03
    assert colour_noise(x + noise).median() == pytest.approx(0.2, rel=0.05)
    assert grey_noise(x + noise[:, :1]).median() == pytest.approx(0.2 * 3**0.5, rel=0.05)


@pytest.mark.parametrize("unet", [{"sample_size": 16, "out_channels": 6}, {"in_channels": 1, "out_channels": 1}])
def test_other_kinds_of_diffusion_model_project(dtape, tmp_path, unet):
    folder = save_tiny_diffusion(tmp_path / "other", **unet)
    assert dtape.json("project", "--corruption", "fog", "--limit", 3, "--diffusion", folder)["projected"] == 3
    side = unet.get("sample_size", 32)
    assert {len(image) for image in dtape.projections().values()} == {side * side * 3}
