"""Without a GPU: every method and sampler keeps to one device, to float32, and to operators that MPS has."""

import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import projected
from meta_device import META, Literals, Tracer

from dtape_cli.api import Adapter
from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion import backend, equalising, lowpass, spectrum
from dtape_cli.diffusion.projector import Projector, _backend
from dtape_cli.diffusion.settings import PHOTO, Blur, Dda, Fast, Ilvr, Paper, Restore
from dtape_cli.method_names import METHODS
from dtape_cli.methods.registry import built_in, choose_method

EAGER = {
    "cotta": {"augmentations": 1},
    "rotta": {"memory": 16},
    "rmt": {"warm_up": 50},
    "eata": {"margin": 1.0},
    "sar": {"margin": 1.0},
    "deyo": {"margin": 1.0, "plpd": 0.0},
}


@pytest.fixture
def tracer(monkeypatch):
    """What torch has for real devices only is borrowed from the CPU."""
    for module in ("dtape_cli.devices", "dtape_cli.adapter.adapter"):
        monkeypatch.setattr(f"{module}.choose_device", lambda name: torch.device(name))
    monkeypatch.setitem(backend.PIXELS_A_BATCH, "meta", 2**17)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr("dtape_cli.methods.draws.seeded", lambda *_: nullcontext())
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    with Literals(), Tracer() as tracer:
        yield tracer
    for cached in (_backend, equalising.dct_matrix, equalising._band_tables, lowpass._matrix, spectrum._colour_axes):
        cached.cache_clear()


def test_the_tracer_finds_each_kind_of_fault(tracer):
    x = torch.arange(6.0).view(3, 2).to(META)
    assert (x + 1).sum().item() == 21 and not tracer.faults
    x + torch.ones(2), x.double(), torch.batch_norm_update_stats(x, None, None, 0.0)
    assert tracer.faults == {"add.Tensor mixes devices", "_to_copy gives float64", "MPS lacks batch_norm_update_stats"}


@pytest.mark.parametrize("diffusion", [PHOTO, "tiny"])
@pytest.mark.parametrize(
    "sampler",
    [Fast(), Restore(), Blur(), Ilvr(steps=2), Paper(start=400, steps=2), Dda(steps=2)],
    ids=lambda sampler: sampler.name,
)
def test_a_sampler_suits_any_device(sample, tiny_diffusion, tracer, diffusion, sampler):
    name, pixels = (
        (PHOTO, np.tile(sample[0][:1], (1, 2, 2, 1))) if diffusion == PHOTO else (tiny_diffusion, sample[0][:1])
    )
    found, expected = (
        projected(Projector(str(name), 0, "fp32", device), sampler, pixels) for device in ("meta", "cpu")
    )
    assert tracer.operators and not tracer.faults
    assert np.abs(found.astype(int) - expected).mean() < 0.1


@pytest.mark.parametrize(("method", "size"), [*((name, 32) for name in METHODS), ("dtape-plus", 112)])
def test_a_method_suits_any_device(sample, embedded, tiny_model, tracer, method, size):
    is_plus = built_in(method).guards_itself
    x = torch.nn.functional.interpolate(to_tensor(corrupt(sample[0][:101], "gaussian_blur", 5)), size)
    settings = EAGER.get(method, {}) | ({"sampler": "blur"} if built_in(method).projections else {})
    if choose_method(method, {}).takes("clean"):
        settings |= {"clean": to_tensor(sample[0][100:]), "clean_labels": sample[1][100:].tolist()}
    if size > 32:
        settings |= {"lopsided": 9.0}
    model = embedded if is_plus and size == 32 else tiny_model
    adapter = Adapter(model.net, method, size=size, device="meta", **settings)
    logits = torch.cat([adapter(batch) for batch in x.split([50, 50, 1])])
    assert logits.std(0).min() > 0 and (not is_plus or {"learning" if size == 32 else "matching"} <= {*adapter.parts})
    assert not tracer.faults
