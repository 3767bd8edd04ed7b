"""A task is a small classifier, trained here on one cue, and a stream of other pictures."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.harm.cues import CUES, DRIFTS, to_bytes
from dtape_cli.classifiers.statistics import store_statistics
from dtape_cli.devices import to_tensor

TRAINING_IMAGES, STEPS = 1400, 250


def pictures(cue, photos, rng):
    """Images and labels, with the classes equally likely. Digits ignore the photographs."""
    if cue == "digits":
        digits = load_digits()
        is_training = len(photos) == TRAINING_IMAGES
        rows = np.random.default_rng(0).permutation(len(digits.images))
        rows = rows[:TRAINING_IMAGES] if is_training else rng.permutation(rows[TRAINING_IMAGES:])[: len(photos)]
        large = np.stack([cv2.resize(16 * x, (32, 32), interpolation=cv2.INTER_CUBIC) for x in digits.images[rows]])
        return to_bytes(large[..., None].repeat(3, 3)), digits.target[rows]
    edit, classes = CUES[cue]
    labels = rng.integers(classes, size=len(photos))
    edited = [edit(x.astype(float), label, rng) for x, label in zip(photos, labels, strict=True)]
    return to_bytes(np.stack(edited)), labels


def drifted(images, drift, rng):
    return to_bytes(np.stack([DRIFTS[drift](x.astype(float), rng) for x in images]))


def tiled(images, tiles):
    return np.tile(images, (1, tiles, tiles, 1))


def rows_with_share(labels, share, count):
    """Rows of which this share is in class 0; with no share, the first rows."""
    if share is None:
        return np.arange(len(labels))[:count]
    first, others = np.flatnonzero(labels == 0), np.flatnonzero(labels != 0)
    count = min(count, int(len(first) / share))
    wanted = round(share * count)
    return np.sort(np.concatenate([first[:wanted], others[: count - wanted]]))


def network(classes, norm="batch", head="pooled"):
    def block(width_in, width, stride):
        if norm == "batch":
            return [nn.Conv2d(width_in, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        convolution = nn.Conv2d(width_in, width, 3, stride, 1)
        nn.init.kaiming_normal_(convolution.weight)
        if width_in == 3:  # without BatchNorm, so short a training needs half of its filters to start on fine detail
            convolution.weight.data[::2] -= convolution.weight.data[::2].mean((2, 3), keepdim=True)
            convolution.weight.data[::2] *= 8
        return [convolution, nn.ReLU()]

    if head == "flat":
        return nn.Sequential(*block(3, 12, 2), *block(12, 20, 2), nn.Flatten(), nn.Linear(20 * 64, classes))
    body = [*block(3, 10, 1), *block(10, 20, 2), *block(20, 32, 2), *block(32, 40, 2)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, classes))


def train(net, images, labels, smoothing):
    x, y = to_tensor(images), torch.from_numpy(labels)
    optimiser = torch.optim.AdamW(net.parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=STEPS)
    for batch in torch.randint(len(x), (STEPS, 40)):
        nn.functional.cross_entropy(net(x[batch]), y[batch], label_smoothing=smoothing).backward()
        optimiser.step()
        optimiser.zero_grad()
        rates.step()
    return net.eval()


@dataclass(frozen=True)
class Task:
    cue: str
    drift: str = "clean"
    norm: str = "batch"
    smoothing: float = 0.0  # of the labels in training: it makes a model unconfident
    share: float | None = None  # of the first class in the stream
    count: int = 200
    head: str = "pooled"

    def model(self, photos, seed, tiles=1):
        torch.manual_seed(seed)
        photos = np.resize(photos, (TRAINING_IMAGES, *photos.shape[1:]))
        images, labels = pictures(self.cue, photos, np.random.default_rng([seed, 0]))
        net = train(network(labels.max() + 1, self.norm, self.head), images, labels, self.smoothing)
        if tiles > 1:  # or the seams and the lack of borders would be a drift, in every stream
            store_statistics(net, to_tensor(tiled(images[:400], tiles)).split(100))
        return net

    def stream(self, photos, seed):
        rng = np.random.default_rng([seed, 1])
        images, labels = pictures(self.cue, photos, rng)
        rows = rows_with_share(labels, self.share, self.count)
        return drifted(images, self.drift, rng)[rows], labels[rows]
