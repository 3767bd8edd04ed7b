"""The fast paths give what fp32 gives, or are not used."""

import numpy as np
import pytest
import torch
from diffusers import UNet2DModel
from helpers import NOISE, flip_bit, projected
from torch import nn

from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.devices import has_fast_bf16, has_fast_int8
from dtape_cli.diffusion.projector import Projector
from dtape_cli.diffusion.samplers import FUNCTIONS
from dtape_cli.diffusion.settings import Fast, Paper, Restore
from dtape_cli.diffusion.unet import int8
from dtape_cli.diffusion.unet.backend import UNetBackend
from dtape_cli.diffusion.unet.checkpoint import obtain_checkpoint
from dtape_cli.diffusion.unet.denoiser import load_unet
from dtape_cli.diffusion.unet.precision import choose_precision, prepare
from dtape_cli.diffusion.unet.winograd import WinogradConv, use_winograd

CPU = torch.device("cpu")
needs_int8 = pytest.mark.skipif(not has_fast_int8(CPU), reason="needs a CPU with AVX2")


def test_rewritten_unet_is_the_same_function(real_ddpm, images):
    plain, t = UNet2DModel.from_pretrained(real_ddpm.weights.parent), torch.tensor([10, 700])
    with torch.no_grad():
        torch.testing.assert_close(load_unet(real_ddpm)(images[:2], t), plain(images[:2], t).sample, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(5, 8, 8), (2, 12, 20), (1, 96, 96), (2, 10, 8), (2, 4, 4)])
def test_winograd_gives_the_convolution_and_its_gradient(shape):
    torch.manual_seed(0)
    plain = nn.Conv2d(128, 136, 3, padding=1).requires_grad_(False)
    x = torch.randn(shape[0], 128, *shape[1:], requires_grad=True)
    found, expected = WinogradConv(plain)(x), plain(x)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    direction = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, x, direction) for output in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_a_unet_with_winograd_is_the_same_function(real_ddpm, images):
    unet, t = load_unet(real_ddpm), torch.tensor([10, 999])
    expected = unet(images[:2], t)
    use_winograd(unet)
    torch.testing.assert_close(unet(images[:2], t), expected, atol=1e-4, rtol=0)
    assert any(isinstance(layer, WinogradConv) for layer in unet.modules())


@pytest.mark.parametrize("features", [(), ("avx2",), ("avx2", "avx512_f")])
def test_winograd_serves_only_processors_whose_widest_vectors_are_avx2(tiny_diffusion, monkeypatch, features):
    changed = []
    monkeypatch.setattr("dtape_cli.devices.cpu_has", lambda feature: feature in features)
    monkeypatch.setattr("dtape_cli.diffusion.unet.backend.use_winograd", changed.append)
    backend = UNetBackend(obtain_checkpoint(str(tiny_diffusion)), CPU, "fp32")
    for sampler in (Fast(), Paper()):
        backend.precision_for(sampler)
    assert len(changed) == (features == ("avx2",))


@needs_int8
def test_int8_is_close_to_fp32_and_ignores_the_batch(real_ddpm, sample):
    pixels = corrupt(sample[0][100:120], "shot_noise", 5)
    projector = Projector(precision="int8", device="cpu")
    coarse = projected(projector, Fast(), pixels)
    assert projector.backend(Fast()).precision_for(Fast()) == "int8"
    assert (
        np.abs(coarse.astype(int) - projected(Projector(precision="fp32", device="cpu"), Fast(), pixels)).mean() < 0.4
    )
    projector.batch_size = 1
    np.testing.assert_array_equal(projected(projector, Fast(), pixels[::-1][:7]), coarse[::-1][:7])


@needs_int8
def test_a_model_that_int8_spoils_runs_in_fp32(dtape, monkeypatch):
    monkeypatch.setattr(int8, "HEADROOM", 0.01)  # clips nearly every activation
    assert "using fp32" in dtape("project", *NOISE).stderr
    assert dtape.json("cache", "list")["recipes"][0]["precision"] == "fp32"


@needs_int8
def test_a_prepared_engine_is_kept_and_a_damaged_one_is_made_again(tiny_diffusion, tmp_path):
    checkpoint = obtain_checkpoint(str(tiny_diffusion))
    assert "int8" in prepare(checkpoint, CPU, "int8", tmp_path)
    (path,) = tmp_path.iterdir()
    original, written = path.read_bytes(), path.stat().st_ino
    prepare(checkpoint, CPU, "int8", tmp_path)
    assert path.stat().st_ino == written
    flip_bit(path, 9)
    assert "int8" in prepare(checkpoint, CPU, "int8", tmp_path)
    assert path.read_bytes() == original


def test_small_jobs_and_guided_samplers_stay_in_fp32_on_a_cpu():
    assert choose_precision(None, CPU, Fast(), 7) == "fp32"
    assert choose_precision(None, CPU, Paper(), 10_000) == "fp32"
    assert choose_precision(None, torch.device("cuda"), Paper(), 7) == "fp16"


def test_fp16_is_for_the_unet_alone(tiny_diffusion, images):
    model = prepare(obtain_checkpoint(str(tiny_diffusion)), CPU, "fp16", None)["fp16"]
    assert {parameter.dtype for parameter in model.network.parameters()} == {torch.float16}
    assert model(images[:1], model.sigmas[999]).dtype == torch.float32


@pytest.mark.skipif(not has_fast_bf16(CPU), reason="emulated bf16 takes a minute")
def test_a_precision_is_tried_with_each_sampler(real_ddpm):
    engine = UNetBackend(real_ddpm, CPU, "bf16")
    assert engine.precision_for(Restore()) == "bf16"
    assert engine.precision_for(Paper()) == "fp32"  # its first gradient is far off


def test_a_sampler_that_fails_its_trial_does_not_take_the_others_to_fp32(tiny_diffusion, monkeypatch):
    monkeypatch.setattr("dtape_cli.diffusion.unet.precision.LEAST_PSNR", 0)
    monkeypatch.setattr("dtape_cli.diffusion.unet.precision.MOST_GRADIENT_ERROR", 0)
    projector = Projector(str(tiny_diffusion), precision="bf16", device="cpu")
    found = [projector.backend(sampler).precision_for(sampler) for sampler in (Paper(start=70), Restore())]
    assert found == ["fp32", "bf16"]


def test_projections_never_use_tf32(tiny_diffusion, sample, monkeypatch):
    allowed = []
    monkeypatch.setitem(FUNCTIONS, "fast", lambda _, x, *__: allowed.append(torch.backends.cudnn.allow_tf32) or x)
    projected(Projector(str(tiny_diffusion), precision="fp32", device="cpu"), Fast(), sample[0][:1])
    assert allowed == [False] and torch.backends.cudnn.allow_tf32
