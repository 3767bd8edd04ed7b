"""The methods, against values worked by hand and plain versions written out here."""

import copy
import math

import pytest
import torch
from helpers import assert_same_weights, build, plain_copy
from torch import nn
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as T

from dtape_cli.api import Adapter
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.classifiers.statistics import blending_with_source, use_batch_statistics
from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.devices import to_tensor
from dtape_cli.methods import augment, colour
from dtape_cli.methods.augmentation import apply_augmentation, draw_augmentation
from dtape_cli.methods.ensembling import Ensemble
from dtape_cli.methods.losses import cross_entropy, entropy, symmetric_cross_entropy
from dtape_cli.methods.registry import choose_method
from dtape_cli.methods.roid import soft_likelihood_ratio
from dtape_cli.methods.updates import restore_at_random


@pytest.mark.parametrize(
    ("conditional", "averaging", "expected"),
    [
        (True, True, [[4, 0], [0.5, 1.5]]),
        (True, False, [[4, 0], [0, 3]]),
        (False, True, [[2, 0.5], [0.5, 1.5]]),
        (False, False, [[0, 1], [0, 3]]),
    ],
)
def test_ensemble_by_hand(conditional, averaging, expected):
    original, projected = torch.tensor([[4.0, 0], [1, 0]]), torch.tensor([[0.0, 1], [0, 3]])
    ensemble = Ensemble(conditional, averaging)
    assert ensemble(original, projected, ensemble.keeps_original(original, projected)).tolist() == expected


def test_losses_by_hand():
    one, other = torch.tensor([[0.75, 0.25]]).log(), torch.tensor([[0.2, 0.8]]).log() + 7
    assert cross_entropy(one, other).item() == pytest.approx(0.75 * 1.609438 + 0.25 * 0.223144)
    assert symmetric_cross_entropy(one, other).item() == pytest.approx((1.262864 + 0.2 * 0.287682 + 0.8 * 1.386294) / 2)
    assert entropy(one).item() == pytest.approx(0.562335)
    assert soft_likelihood_ratio(one).item() == pytest.approx(-0.5 * math.log(3), abs=1e-4)


def test_five_steps_of_dtape_match_a_plain_version(tiny_model, images, monkeypatch):
    source, images = tiny_model.double(), images.double()
    method, student, teacher = build("dtape", source, momentum=0.9), plain_copy(source), plain_copy(source)
    optimiser = torch.optim.Adam(student.parameters(), lr=1e-3, betas=(0.9, 0.999))
    losses, backward = [], torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: (losses.append(loss.item()), backward(loss)))
    monkeypatch.setattr("dtape_cli.methods.dtape.augment", lambda x: augment(x.float()).double())

    for step in range(5):
        x, g = images[20 * step : 20 * step + 20], images[100 + 20 * step : 120 + 20 * step]
        losses.clear()
        torch.manual_seed(step)
        scored = method(x, [g])
        our_loss = sum(losses)

        torch.manual_seed(step)
        x_augmented, g_augmented = augment(x.float()).double(), augment(g.float()).double()
        with torch.no_grad():
            keep = (teacher(x).softmax(1).amax(1) > teacher(g).softmax(1).amax(1)).double()[:, None]
            y_teacher = keep * teacher(x) + (1 - keep) * (teacher(x) + teacher(g)) / 2
        y_student, y_augmented = (
            keep * student(a) + (1 - keep) * (student(a) + student(b)) / 2
            for a, b in ((x, g), (x_augmented, g_augmented))
        )
        loss = -0.5 * (y_teacher.softmax(1) * (y_student.log_softmax(1) + y_augmented.log_softmax(1))).sum(1).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        for slow, quick in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data = 0.9 * slow.data + 0.1 * quick.data

        assert 0 < keep.mean() < 1
        assert our_loss == pytest.approx(loss.item(), abs=1e-9)
        torch.testing.assert_close(scored, y_teacher)
        assert_same_weights(method.student, student, 1e-7)
        assert_same_weights(method.model, teacher, 1e-7)
    assert (method.model.net[0].weight - source.net[0].weight).abs().max() > 1e-3


def test_dda_averages_the_frozen_probabilities(tiny_model, images):
    x, g = images[:9], images[9:18]
    expected = (tiny_model(x).softmax(1) + tiny_model(g).softmax(1)) / 2
    torch.testing.assert_close(build("dda", tiny_model)(x, [g]).softmax(1), expected)


@pytest.mark.parametrize(("precision", "passes"), [("fp32", 2), ("bf16", 3)])
def test_ddas_first_pass_serves_the_health_check_if_it_is_exact(tiny_model, images, precision, passes):
    adapter, seen = Adapter(tiny_model, "dda", sampler="blur", classifier_precision=precision), []
    with nn.modules.module.register_module_forward_pre_hook(lambda layer, _: seen.append(type(layer))):
        adapter(images[:16])
    assert seen.count(nn.Linear) == passes
    assert adapter.health.frozen == tiny_model(images[:16]).argmax(1).tolist()


@pytest.mark.parametrize(("threshold", "forwards"), [(0.0, 1), (1.0, 32)])
def test_cotta_augments_only_when_the_source_is_unsure(tiny_model, images, threshold, forwards):
    method, calls = build("cotta", tiny_model, threshold=threshold), []
    method.model.register_forward_hook(lambda *_: calls.append(1))
    method(images[:8], [])
    assert len(calls) == forwards


def test_restore_returns_a_share_of_the_weights_exactly(embedded):
    changed = copy.deepcopy(embedded)
    for parameter in changed.parameters():
        parameter += 1
    restore_at_random(changed, embedded, 0.01)
    pairs = zip(changed.parameters(), embedded.parameters(), strict=True)
    restored = torch.cat([(a == b).flatten() for a, b in pairs])
    assert restored.float().mean() == pytest.approx(0.01, rel=0.05)


def test_adacontrast_takes_pseudo_labels_from_neighbours_after_its_warm_up(embedded, images):
    method = build("adacontrast", embedded, warm_up=40, memory=60)
    for x in images[:80].split(40):
        method(x, [])
    assert len(method.bank) == len(method.keys) == 60
    method.bank_probabilities = torch.eye(10)[7].expand(60, 10)
    method(images[80:100], [])
    assert method.key_labels[-20:].tolist() == [7] * 20


def test_a_model_without_batch_norm_does_not_collapse_under_the_defaults(embedded, sample):
    """The embedded classifier with its statistics folded in, and a LayerNorm before its head."""
    net = embedded.net
    for name, layer in list(net.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            net.set_submodule(name, FrozenBatchNorm2d(layer.num_features))
            net.get_submodule(name).load_state_dict(layer.state_dict())
    net.head = nn.Sequential(nn.LayerNorm(net.head.in_features), net.head)
    x, labels = to_tensor(corrupt(sample[0], "fog", 5)), torch.from_numpy(sample[1])

    def error_after(name, **options):
        method = build(name, embedded, **options)
        for batch in x.split(25):
            method(batch, [batch])
        return (getattr(method, "student", method.model)(x).argmax(1) != labels).float().mean()

    source = error_after("source")
    assert error_after("dtape") < source + 0.05 < error_after("dtape", lr=1e-2) - 0.2
    assert error_after("tent") < source + 0.05


def test_models_without_batch_norm_get_a_lower_rate(models, tiny_model):
    grouped = load_classifier(f"{models}:grouped").model
    assert choose_method("dtape").options_for(tiny_model)["lr"] == 1e-3
    assert choose_method("dtape").options_for(grouped)["lr"] == 1e-5
    assert choose_method("dtape", {"lr": 0.1}).options_for(grouped)["lr"] == 0.1


@pytest.mark.parametrize(
    ("name", "amount"),
    [("brightness", 1.3), ("contrast", 0.7), ("saturation", 1.5), ("gamma", 0.7), ("hue", 0.1), ("hue", -0.1)],
)
def test_colour_adjustments_match_torchvision(images, name, amount):
    x = torch.cat([images[:8], torch.rand(2, 3, 32, 32), torch.zeros(1, 3, 32, 32)])
    torch.testing.assert_close(
        colour.ADJUSTMENTS[name](x, amount), getattr(T, f"adjust_{name}")(x, amount), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("side", [32, 48])
@pytest.mark.parametrize("seed", range(4))
def test_augmentation_matches_cottas_recipe_in_torchvision(images, side, seed):
    torch.manual_seed(seed)
    x, draw = T.resize(images[:4], [side, side]), draw_augmentation(side)
    expected = x
    for name, amount in draw.colours:
        expected = getattr(T, f"adjust_{name}")(expected, amount)
    expected = T.pad(expected, [side // 2], padding_mode="edge")
    expected = T.affine(expected, draw.degrees, list(draw.shift), draw.zoom, [0.0], InterpolationMode.BILINEAR)
    expected = T.center_crop(T.gaussian_blur(expected, [5, 5], [draw.blur] * 2), [side])
    torch.testing.assert_close(
        apply_augmentation(x, draw), expected.flip(3) if draw.flip else expected, atol=1e-3, rtol=0
    )


def test_blended_statistics_are_those_of_the_mixture():
    seen, x = 3 * torch.randn(300, 2, 4, 4) + 1, torch.randn(100, 2, 4, 4)
    layer = nn.BatchNorm2d(2)
    layer.running_var, layer.running_mean = torch.var_mean(seen, (0, 2, 3), correction=0)
    use_batch_statistics(layer)
    with blending_with_source(layer, 0.75, len(x)):
        blended = layer(x)
    torch.testing.assert_close(blended, nn.BatchNorm2d(2)(torch.cat([x, seen]))[:100])
