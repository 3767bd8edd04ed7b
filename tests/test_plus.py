"""The parts of dtape-plus, each against what it is for."""

import copy
import math

import pytest
import torch
from torch import nn

from benchmarks.harm.tasks import Task
from dtape_cli.api import Adapter
from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion import equalising
from dtape_cli.diffusion.equalising import band_levels, stretch
from dtape_cli.diffusion.reference import SAMPLE_BANDS, sample_reference
from dtape_cli.diffusion.spectrum import matched, mean_levels, spectrum
from dtape_cli.methods.plus import drift, evidence
from dtape_cli.methods.plus.drift import Reading
from dtape_cli.methods.plus.judging import Finding, beats_frozen, diagnose
from dtape_cli.methods.plus.mirror import MirrorCheck
from dtape_cli.methods.plus.norm import AdaptiveNorm, Mixture


def equalise(x):
    return equalising.equalise(x, torch.tensor(SAMPLE_BANDS))


def error(adapter, x, labels, batch_size):
    return 100 * (torch.cat([adapter(batch).argmax(1) for batch in x.split(batch_size)]).numpy() != labels).mean()


def test_typical_levels_are_those_of_the_embedded_sample(images):
    assert band_levels(images).mean(0).tolist() == pytest.approx(SAMPLE_BANDS, abs=0.006)


def test_equalising_undoes_faded_contrast_and_much_of_a_blur(embedded, sample, images):
    untinted = images - images.mean((2, 3), keepdim=True) + 0.5
    torch.testing.assert_close(equalise(0.4 + 0.2 * untinted), equalise(untinted), atol=1e-3, rtol=0)
    blurred = to_tensor(corrupt(sample[0], "gaussian_blur", 5))
    before, after = (error(embedded, x, sample[1], 200) for x in (blurred, equalise(blurred)))
    assert after < 0.6 * before
    torch.testing.assert_close(
        equalise(torch.full((1, 3, 8, 8), 0.3)), torch.full((1, 3, 8, 8), 0.5), atol=1e-3, rtol=0
    )


def test_matching_leaves_ordinary_streams_alone_and_undoes_a_smear_in_one_direction(embedded, sample, images):
    def match(x):
        return matched(spectrum(x), mean_levels(spectrum(x)), sample_reference().spectrum_at(32))

    smeared = nn.functional.avg_pool2d(images, (1, 5), 1, (0, 2), count_include_pad=False)
    torch.testing.assert_close(match(images), stretch(stretch(images)), atol=1e-4, rtol=0)
    assert error(embedded, match(smeared), sample[1], 200) < 0.7 * error(embedded, equalise(smeared), sample[1], 200)


def test_fitted_statistics_are_those_of_the_batch_and_serve_later_ones(embedded, images):
    norm, x = AdaptiveNorm(embedded), 0.5 * images[:40]
    fitted = norm(embedded, x, Mixture(0.0))
    torch.testing.assert_close(fitted, copy.deepcopy(embedded).train()(x), atol=1e-3, rtol=0)
    torch.testing.assert_close(norm(embedded, x[:3]), fitted[:3], atol=1e-3, rtol=0)


def test_balanced_statistics_count_each_class_alike():
    layer, x = nn.BatchNorm1d(1), torch.tensor([[0.0]] * 6 + [[4.0]] * 2)
    mixture = Mixture.balanced(torch.cat([2 - x, x - 2], 1))
    assert [float(moment) for moment in mixture.of(layer, x)] == pytest.approx([2, 4])


def test_evidence_by_hand():
    logits = torch.tensor([[4.0, 0], [1, 0], [0, 2], [0, 9]])
    assert (evidence.clearance(logits), evidence.diversity(logits)) == (1.5, pytest.approx(math.log(2)))
    assert evidence.correlation(logits, 3 * logits + torch.tensor([50, 0])) == pytest.approx(1)
    assert evidence.surer_half(logits).tolist() == [True, False, False, True]


def test_a_lopsided_mix_of_classes_is_not_taken_for_drift():
    net = nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.Linear(1, 2))
    net[1].weight.data, net[1].bias.data = torch.tensor([[-1.0], [1]]), torch.zeros(2)
    dark, bright = 0.2 + 0.02 * torch.randn(2, 100, 1) + torch.tensor([0, 0.6]).view(2, 1, 1)
    net(torch.cat([dark, bright]))
    net.eval().requires_grad_(False).classes = 2
    lopsided = drift.read(net, torch.cat([dark, bright[:10]]))
    assert lopsided.distance > 0.5 and not lopsided.has_drifted
    assert drift.read(net, 0.7 * torch.cat([dark, bright])).has_drifted


def test_a_useless_view_is_left_out(embedded, sample):
    x, adapter = to_tensor(corrupt(sample[0], "gaussian_blur", 5)), Adapter(embedded, sampler="blur", device="cpu")
    method = adapter.method
    assert error(lambda x: method(x, [torch.rand_like(x), x]), x, sample[1], 200) < 12
    assert set(method.weights) == {0, 1, 3}


def test_learning_that_only_shrinks_the_margins_is_kept_and_learning_that_loses_the_classes_is_undone(embedded, sample):
    x, adapter = to_tensor(corrupt(sample[0], "gaussian_blur", 5)), Adapter(embedded.net, "plus-direct", device="cpu")
    adapter(x[:100])
    teacher = adapter.method.model.net
    for parameter in teacher.head.parameters():
        parameter *= 0.3
    adapter(x[100:])
    assert {"equalising", "learning"} <= adapter.parts.keys()
    teacher.head.weight.copy_(teacher.head.weight.roll(1, 0))
    assert error(adapter, x, sample[1], 200) < 15
    torch.testing.assert_close(teacher.head.weight, embedded.net.head.weight, atol=1e-3, rtol=0)


def test_digits_are_not_matched_to_photographs_and_a_smear_is(embedded, sample, images):
    task = Task("digits", "noise", head="flat", count=100)
    digits, photos = Adapter(task.model(sample[0], seed=0), "plus-direct"), Adapter(embedded, "plus-direct")
    photos(nn.functional.avg_pool2d(images, (1, 5), 1, (0, 2), count_include_pad=False))
    method, x = digits.method, to_tensor(task.stream(sample[0], seed=0)[0])
    method.statistics = "batch"
    method._first_looks(x, [], Mixture(0.0, near=0.6), Finding.MIXED)
    assert "matching" in photos.parts and not method.is_matching


def test_batches_of_one_class_do_not_spoil_it(embedded, sample, images):
    order = sample[1].argsort()
    guarded, unguarded = (
        error(Adapter(embedded, "plus-direct", device="cpu", **options), images[order], sample[1][order], 20)
        for options in ({}, {"lopsided": 100.0})
    )
    assert guarded + 10 < unguarded and guarded < 8


def test_it_adapts_one_image_at_a_time(embedded, sample):
    x, labels = to_tensor(corrupt(sample[0][:80], "speckle_noise", 5)), sample[1][:80]
    assert error(Adapter(embedded, "plus-direct", device="cpu"), x, labels, 1) < error(embedded, x, labels, 80) - 15


def test_only_classes_that_a_mirror_swaps_lose_it():
    labels = torch.arange(400) % 20
    plain = (0.1 + torch.rand(400, 1)) * torch.eye(20)[labels]  # never confident
    check = MirrorCheck(20)
    check.observe(plain, plain[:, [1, 0, *range(2, 20)]])
    assert torch.equal(check.allows(plain), labels > 1)
    check.observe(plain, plain.roll(1, 1))
    assert not check.allows(plain).any()


@pytest.mark.parametrize(
    ("classes", "distance", "finding"),
    [(21, 0.06, Finding.MIXED), (8, 0.06, Finding.LOPSIDED), (8, 0.1, Finding.UNCLEAR), (2, 0.15, Finding.LOPSIDED)],
)
def test_the_fewer_of_many_classes_show_the_further_they_must_be_to_count_as_a_collapse(classes, distance, finding):
    margins = torch.linspace(0.01, 1, 64)[:, None] ** 2
    frozen = Reading(margins * torch.eye(1000)[torch.arange(64) % classes], distance, 0.12, is_extreme=True)
    assert diagnose(frozen, frozen, 0.6 * margins * torch.eye(1000)[:64], lopsided=0.18) is finding


@pytest.mark.parametrize(("classes", "is_trusted"), [(10, True), (1000, False)])
def test_a_quarter_of_changed_predictions_shows_drift_among_few_classes_only(classes, is_trusted):
    predicted = torch.arange(32) % 8
    frozen = Reading(torch.eye(classes)[predicted], 0.05)
    adapted = torch.eye(classes)[torch.cat([predicted[:8].roll(1), predicted[8:]])]
    assert beats_frozen(1.0, adapted, frozen, Finding.MIXED) is is_trusted
