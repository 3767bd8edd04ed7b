"""dtape-plus on large images: what it computes, when it judges, and what it does for real classifiers."""

from itertools import permutations

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.transforms import v2

from dtape_cli.api import Adapter
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.classifiers.statistics import store_statistics
from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.devices import to_tensor

SIDE = 112


@pytest.fixture(scope="module")
def large(images):
    return nn.functional.interpolate(images[:64], SIDE, mode="bicubic").clamp(0, 1)


def counting_judgements(adapter, monkeypatch):
    steps, judge = [], adapter.method._judge
    monkeypatch.setattr(type(adapter.method), "_judge", lambda _, *given: steps.append(adapter.steps) or judge(*given))
    return steps


def test_a_steady_stream_is_judged_ever_less_often_and_a_change_at_once(tiny_model, large, monkeypatch):
    adapter = Adapter(tiny_model.net, "plus-direct", size=SIDE, lopsided=9.0)
    judged = counting_judgements(adapter, monkeypatch)
    for x in [large] * 9 + [0.3 * large] * 3:
        adapter(x)
    assert judged == [1, 2, 7, 10, 11]


def smeared(x, down, right):
    return sum(x.roll((step * down, step * right), (2, 3)) for step in range(-5, 6)) / 11


def grainy(x, channels, strength):
    grain = torch.randn(len(x), channels, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    return (x + strength * grain).clamp(0, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: (smeared(x, 0, 1), smeared(x, 0, 1).transpose(2, 3)),
        lambda x: (smeared(x, 1, 1), smeared(x, 1, 1).flip(3)),
        lambda x: (grainy(x, 1, 0.05), grainy(x, 3, 0.05 * 3**0.5)),
    ],
    ids=["a smear turns", "a slant is mirrored", "grain becomes coloured"],
)
def test_a_change_that_keeps_the_level_of_each_band_ends_the_rest(tiny_model, large, monkeypatch, change):
    adapter = Adapter(tiny_model.net, "plus-direct", size=SIDE, lopsided=9.0)
    judged = counting_judgements(adapter, monkeypatch)
    before, after = change(large)
    for x in (before, before, before, after):
        adapter(x)
    assert judged == [1, 2, 4]


def test_between_judgements_an_answer_does_not_depend_on_the_other_images(tiny_model, large):
    adapter = Adapter(tiny_model.net, size=SIDE, lopsided=9.0, classifier_precision="fp32", precision="fp32")
    *_, judged, rested = (adapter(large) for _ in range(3))
    assert {"batch statistics", "matching", "projection"} <= adapter.parts.keys()
    torch.testing.assert_close(rested, judged)
    torch.testing.assert_close(adapter(large[5:6], learn=False), judged[5:6], atol=1e-3, rtol=0)


def test_a_stream_without_drift_takes_one_pass_and_no_projection(tiny_model, large):
    store_statistics(tiny_model, [large])
    adapter, seen = Adapter(tiny_model.net, size=SIDE), []
    with nn.modules.module.register_module_forward_pre_hook(
        lambda layer, given: seen.append(len(given[0])) if isinstance(layer, nn.Linear) else None
    ):
        answers = [adapter(large) for _ in range(4)]
    assert seen == [64] * 4 and adapter.recipe.projections.projected == 0
    torch.testing.assert_close(answers[-1], tiny_model(large))


def errors(name, x, labels):
    """Of the frozen model and of the default, with the parts that this used."""
    model = load_classifier(name).model
    adapter = Adapter(model)
    frozen, adapted = (int((logits.argmax(1).numpy() != labels).sum()) for logits in (model(x), adapter(x)))
    return frozen, adapted, adapter.parts


def test_a_drifted_camera_that_sees_two_of_a_thousand_classes_keeps_the_stored_statistics(real_photos):
    torch.manual_seed(0)
    rows, glance = 20 + torch.arange(20) % 2, v2.RandomResizedCrop(224, (0.5, 1))
    x = torch.stack([glance(image) for image in to_tensor(real_photos[0])[rows]])
    ghosted = sum(x.roll((step, 2 * step), (2, 3)) for step in (-3, 0, 3)) / 3
    frozen, adapted, parts = errors("timm:resnet50.tv_in1k", ghosted, real_photos[1][rows])
    assert adapted <= frozen and "batch statistics" not in parts


def test_a_transformer_gets_its_views_and_centring_under_drift(real_photos):
    blurred = to_tensor(corrupt(real_photos[0][:28], "gaussian_blur", 5))
    frozen, adapted, parts = errors("timm:vit_small_patch16_224.augreg_in21k_ft_in1k", blurred, real_photos[1][:28])
    assert adapted <= frozen - 3 and {"matching", "centring"} <= parts.keys()


def test_rippled_glass_does_not_pass_for_a_stream_of_few_classes(real_photos):
    rows, columns = np.indices((224, 224))
    down, right = ((one + 3 * np.sin(other / 3)).round().astype(int) for one, other in permutations((rows, columns)))
    rippled = to_tensor(real_photos[0][:32, down.clip(0, 223), right.clip(0, 223)])
    frozen, adapted, parts = errors("timm:resnet18.a1_in1k", rippled, real_photos[1][:32])
    assert adapted <= frozen - 5 and "batch statistics" in parts
