"""The parts of dtape-plus, each against what it is for."""

import pytest
import torch
from dtape_cli.methods.spectrum import matched, mean_levels, spectrum
from torch import nn

from dtape_cli.api import Adapter
from dtape_cli.classifiers.statistics import BlendRecent
from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.equalising import TYPICAL_LEVELS, band_levels, equalise, stretch


def error(adapter, x, labels, batch_size):
    return 100 * (torch.cat([adapter(batch).argmax(1) for batch in x.split(batch_size)]).numpy() != labels).mean()


def test_typical_levels_are_those_of_the_embedded_sample(images):
    assert band_levels(images).mean(0).tolist() == pytest.approx(TYPICAL_LEVELS, abs=0.006)


def test_equalising_undoes_faded_contrast_and_much_of_a_blur(embedded, sample, images):
    torch.testing.assert_close(equalise(0.4 + 0.2 * images), equalise(images), atol=1e-3, rtol=0)
    blurred = to_tensor(corrupt(sample[0], "gaussian_blur", 5))
    before, after = (error(embedded, x, sample[1], 200) for x in (blurred, equalise(blurred)))
    assert after < 0.6 * before
    torch.testing.assert_close(
        equalise(torch.full((1, 3, 8, 8), 0.3)), torch.full((1, 3, 8, 8), 0.5), atol=1e-3, rtol=0
    )


def test_matching_leaves_ordinary_streams_alone_and_undoes_a_smear_in_one_direction(embedded, sample, images):
    def match(x, strength=1.0):
        return matched(spectrum(x), mean_levels(spectrum(x)), strength)

    smeared = nn.functional.avg_pool2d(images, (1, 5), 1, (0, 2), count_include_pad=False)
    torch.testing.assert_close(match(images), stretch(images), atol=1e-4, rtol=0)
    torch.testing.assert_close(match(smeared, strength=0), stretch(smeared), atol=1e-4, rtol=0)
    assert error(embedded, match(smeared), sample[1], 200) < 0.7 * error(embedded, equalise(smeared), sample[1], 200)


def test_recent_statistics_of_small_batches_add_up_to_those_of_the_whole():
    layer, x, recent = nn.BatchNorm2d(2).eval(), 3 * torch.randn(12, 2, 4, 4) + 1, []
    for number, batch in enumerate(x.split(4), 1):
        with BlendRecent(recent, batch_share=1 / number, source_share=0):
            last = layer(batch)
    torch.testing.assert_close(last, nn.BatchNorm2d(2)(x)[8:])


def test_a_useless_view_gets_no_weight(embedded, sample, images):
    def error_with(**options):
        method = Adapter(embedded, sampler="blur", device="cpu", **options)._learner.method
        return error(lambda x: method(x, [torch.rand_like(x)] * 6), images, sample[1], 200)

    assert error_with(lopsided=100.0) + 5 < error_with(lopsided=100.0, selectivity=0)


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


def test_classes_that_a_mirror_swaps_are_not_mirrored(images):
    which_side_is_brighter = nn.Sequential(nn.AdaptiveAvgPool2d((1, 2)), nn.Flatten(), nn.Linear(6, 2, bias=False))
    which_side_is_brighter[2].weight.data = 20 * torch.tensor([[1.0, -1] * 3, [-1, 1] * 3])
    labels = torch.arange(200) % 2
    x = 0.5 * images + 0.5 * ((torch.arange(32) >= 16) == labels.view(-1, 1, 1, 1))
    adapter = Adapter(which_side_is_brighter, sampler="blur", device="cpu")
    assert error(adapter, x, labels.numpy(), 50) == 0
