"""A few steps of each baseline against a plain version written out here, and the published settings."""

import copy
import math

import pytest
import timm
import torch
from helpers import assert_same_weights, build, plain_copy
from torch import nn
from torch.nn import functional as F

from dtape_cli.api import Adapter, UserError
from dtape_cli.classifiers.statistics import lower_normalisation_parameters
from dtape_cli.methods.clean import CleanImages
from dtape_cli.methods.deyo import shuffle_patches
from dtape_cli.methods.registry import choose_method

LOG_CLASSES = math.log(10)
CLOSE = 1e-8


@pytest.fixture
def source(tiny_model, images):
    """Sure of some images and unsure of others, so that every filter has work to do."""
    model, x = tiny_model.double(), images.double()
    logits = plain_copy(model)(x).detach()
    head, gain = model.net[-1], 3 / logits.std(0).mean()
    head.bias.copy_(gain * (head.bias - logits.mean(0)))
    head.weight *= gain
    return model


@pytest.fixture
def batches(images):
    return images.double().split(40)


def altered(x, *_, **__):
    """Stands in for a random augmentation."""
    return 0.8 * x.flip(3)


def entropies(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


def soft(target, logits):
    return F.cross_entropy(logits, target.softmax(1), reduction="none")


def symmetric(one, other):
    return (soft(one, other) + soft(other, one)) / 2


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def mix_into(slow, quick, momentum):
    for old, new in zip(slow.parameters(), quick.parameters(), strict=True):
        old.data = momentum * old.data + (1 - momentum) * new.data


def assert_learned_alike(ours, plain, source):
    assert_same_weights(ours, plain, CLOSE)
    assert (ours.net[1].weight - source.net[1].weight).abs().max() > 1e4 * CLOSE


def as_clean(x, labels=None):
    """One batch, so that the order in which it is drawn does not matter."""
    return CleanImages(lambda rows: x[rows], len(x), labels, "digest", len(x))


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_tent(source, batches, name):
    method, plain = build("tent", source, optimiser=name), plain_copy(source)
    optimiser = torch.optim.Adam(plain.net[1].parameters(), 1e-3)
    if name == "sgd":
        optimiser = torch.optim.SGD(plain.net[1].parameters(), 1e-3, momentum=0.9, nesterov=True)
    for x in batches:
        logits = plain(x)
        torch.testing.assert_close(method(x, []), logits)
        descend(optimiser, entropies(logits).mean())
    assert_learned_alike(method.model, plain, source)


@pytest.mark.parametrize("has_clean", [False, True])
def test_eata(source, batches, has_clean):
    clean = 1 - batches[0]
    method = build("eata", source, as_clean(clean) if has_clean else None, fisher_weight=1e4)
    plain, trend, left_out = plain_copy(source), None, set()
    trained = list(plain.net[1].parameters())
    optimiser = torch.optim.Adam(trained, 1e-3)
    gradients = torch.autograd.grad(F.cross_entropy(plain(clean), plain(clean).argmax(1)), trained)
    for x in batches:
        logits = plain(x)
        torch.testing.assert_close(method(x, []), logits)
        kept = []
        for row in logits:
            if entropies(row) >= 0.4 * LOG_CLASSES:
                left_out.add("unreliable")
            elif trend is not None and F.cosine_similarity(trend, row.softmax(0), dim=0) >= 0.4:
                left_out.add("redundant")
            else:
                kept.append(row)
        kept = torch.stack(kept)
        newest = kept.detach().softmax(1).mean(0)
        trend = newest if trend is None else 0.9 * trend + 0.1 * newest
        loss = (entropies(kept) / (entropies(kept).detach() - 0.4 * LOG_CLASSES).exp()).mean()
        for gradient, now, first in zip(gradients, trained, source.net[1].parameters(), strict=True):
            loss = loss + has_clean * 1e4 * (gradient**2 * (now - first) ** 2).sum()
        descend(optimiser, loss)
    assert left_out == {"unreliable", "redundant"}
    assert_learned_alike(method.model, plain, source)


def test_sar(source, batches):
    method, plain = build("sar", source, lr=0.1, recovery=0), plain_copy(source)
    optimiser = torch.optim.SGD(plain.net[1].parameters(), 0.1, momentum=0.9)
    for x in batches:
        logits = plain(x)
        torch.testing.assert_close(method(x, []), logits)
        reliable = entropies(logits) < 0.4 * LOG_CLASSES
        gradients = torch.autograd.grad(entropies(logits)[reliable].mean(), plain.net[1].parameters())
        uphill = copy.deepcopy(plain)
        for parameter, gradient in zip(uphill.net[1].parameters(), gradients, strict=True):
            parameter.data += 0.05 * gradient / torch.cat(gradients).norm()
        again = entropies(uphill(x))[reliable]
        gradients = torch.autograd.grad(again[again < 0.4 * LOG_CLASSES].mean(), uphill.net[1].parameters())
        plain.net[1].weight.grad, plain.net[1].bias.grad = gradients
        optimiser.step()
    assert_learned_alike(method.model, plain, source)


def test_sar_returns_to_the_source_when_its_loss_is_suspiciously_low(source, batches):
    method = build("sar", source, lr=0.1, recovery=10)
    method(batches[0], [])
    assert_same_weights(method.model, source, 0)


def test_deyo(source, batches, monkeypatch):
    monkeypatch.setattr("dtape_cli.methods.deyo.shuffle_patches", altered)
    method, plain = build("deyo", source), plain_copy(source)
    optimiser = torch.optim.Adam(plain.net[1].parameters(), 1e-3)
    for x in batches:
        logits = plain(x)
        torch.testing.assert_close(method(x, []), logits)
        reliable = entropies(logits) < 0.5 * LOG_CLASSES
        before, after = logits[reliable].softmax(1), plain(altered(x[reliable])).softmax(1)
        drops = (before - after)[range(len(before)), before.argmax(1)].detach()
        losses = entropies(logits[reliable])
        weights = 1 / (losses.detach() - 0.4 * LOG_CLASSES).exp() + 1 / (-drops).exp()
        assert 0 < (drops > 0.2).sum() < reliable.sum() < len(x)
        descend(optimiser, (weights * losses)[drops > 0.2].mean())
    assert_learned_alike(method.model, plain, source)


def test_patches_are_shuffled_whole_and_for_each_image(images):
    def patches(image):
        return [tuple(part.flatten().tolist()) for row in image.split(8, 1) for part in row.split(8, 2)]

    one, other = map(patches, shuffle_patches(images[[0, 0]], 4))
    assert sorted(one) == sorted(other) == sorted(patches(images[0])) and one != other
    assert shuffle_patches(torch.rand(2, 3, 30, 30), 4).shape == (2, 3, 30, 30)


def test_roid(source, batches, monkeypatch):
    def unit(values):
        return (values - values.min()) / (values.max() - values.min())

    monkeypatch.setattr("dtape_cli.methods.roid.augment", altered)
    method, plain, trend = build("roid", source), plain_copy(source), torch.full((10,), 0.1).double()
    method.trend = trend
    optimiser = torch.optim.Adam(plain.net[1].parameters(), 1e-3)
    for x in batches:
        logits = plain(x)
        shares = logits.detach().softmax(1)
        smoothing = 0.1 / shares.mean(0).max()
        prior = (shares.mean(0) + smoothing) / (1 + 10 * smoothing)
        torch.testing.assert_close(method(x, []), 10 * prior * logits)
        novelty = unit(1 - F.cosine_similarity(trend[None], shares))
        weights = (3 * novelty * unit(-entropies(logits.detach()))).exp()
        kept, trend = novelty >= novelty.mean(), 0.9 * trend + 0.1 * shares.mean(0)
        capped = logits[kept].softmax(1).clamp(max=0.99)
        losses = symmetric(logits[kept], plain(altered(x[kept]))) - (capped * (capped / (1 - capped) + 1e-5).log()).sum(
            1
        )
        descend(optimiser, (weights[kept] * losses).sum() / len(x))
        mix_into(plain, source, 0.99)
    assert_learned_alike(method.model, plain, source)


@pytest.mark.parametrize(("threshold", "restore"), [(0.0, 0.0), (1.0, 0.0), (1.0, 1.0)])
def test_cotta(source, batches, monkeypatch, threshold, restore):
    monkeypatch.setattr("dtape_cli.methods.mean_teacher.augment", altered)
    method = build("cotta", source.float(), momentum=0.9, augmentations=2, threshold=threshold, restore=restore, lr=0.1,
                   optimiser="sgd")  # fmt: skip
    student, teacher = plain_copy(source), plain_copy(source)
    optimiser = torch.optim.SGD(student.parameters(), 0.1, momentum=0.9, nesterov=True)
    for x in (batch.float() for batch in batches[:3]):
        target = teacher(altered(x) if threshold else x).detach()
        torch.testing.assert_close(method(x, []), target, atol=1e-3, rtol=0)
        descend(optimiser, soft(target, student(x)).mean())
        mix_into(teacher, student, 0.9)
        mix_into(student, source, 1 - restore)
    assert_same_weights(method.student, student, 1e-4)
    assert_same_weights(method.model, teacher, 1e-4)
    assert not threshold or (teacher.net[0].weight - source.net[0].weight).abs().max() > 1e-3


class RobustNorm(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias = layer.weight.requires_grad_(), layer.bias.requires_grad_()
        self.mean, self.variance = layer.running_mean, layer.running_var

    def forward(self, x):
        x, mean, variance = x.movedim(1, 3), self.mean, self.variance
        if self.training:
            mean = 0.95 * mean + 0.05 * x.mean((0, 1, 2))
            variance = 0.95 * variance + 0.05 * x.var((0, 1, 2), correction=0)
            self.mean, self.variance = mean.detach(), variance.detach()
        return ((x - mean) / (variance + 1e-5).sqrt() * self.weight + self.bias).movedim(3, 1)


def remember(memory, entry, capacity):
    """`memory` has a list for each class, of entries with an image, a class, an uncertainty and an age."""

    def score(one):
        return 1 / (1 + math.exp(-one["age"] / capacity)) + one["uncertainty"] / LOG_CLASSES

    rivals = memory[entry["class"]]
    if len(rivals) < capacity / 10:
        is_full = sum(map(len, memory)) == capacity
        rivals = [one for some in memory if is_full and len(some) == max(map(len, memory)) for one in some]
    worst = max(rivals, key=score, default=None)
    if worst and score(worst) > score(entry):
        memory[worst["class"]] = [one for one in memory[worst["class"]] if one is not worst]
    if not worst or score(worst) > score(entry):
        memory[entry["class"]].append(entry)
    for one in (one for some in memory for one in some):
        one["age"] += 1


def test_rotta(source, batches, monkeypatch):
    monkeypatch.setattr("dtape_cli.methods.rotta.augment", altered)
    layer = source.net[1]
    layer.running_var, layer.running_mean = torch.var_mean(source.net[0](1.1 * batches[0]), (0, 2, 3))
    method, memory, seen = build("rotta", source, memory=16, momentum=0.9), [[] for _ in range(10)], 0
    student, teacher = copy.deepcopy(source), copy.deepcopy(source)
    student.net[1], teacher.net[1] = RobustNorm(student.net[1]), RobustNorm(teacher.net[1])
    optimiser = torch.optim.Adam(student.net[1].parameters(), 1e-3)
    for x in batches:
        logits = teacher.eval()(x).detach()
        torch.testing.assert_close(method(x, []), logits)
        for image, row in zip(x, logits, strict=True):
            remember(memory, {"image": image, "class": int(row.argmax()), "uncertainty": entropies(row), "age": 0}, 16)
            seen += 1
            if seen % 16 == 0:
                held = [one for some in memory for one in some]
                stack, ages = torch.stack([one["image"] for one in held]), x.new_tensor([one["age"] for one in held])
                teacher.net[1].train()
                losses = soft(teacher(stack).detach(), student(altered(stack)))
                descend(optimiser, (losses * (-ages / 16).sigmoid()).mean())
                mix_into(teacher, student, 0.9)
    assert len(held) == 16
    assert_learned_alike(method.student, student, source)
    assert_learned_alike(method.model, teacher, source)


def pull_together(views):
    """Each of an image's three views against all other views in the batch."""
    units = [(number, F.normalize(row, dim=0)) for view in views for number, row in enumerate(view)]
    losses = []
    for place, (image, anchor) in enumerate(units):
        others = units[:place] + units[place + 1 :]
        shares = (torch.stack([unit for _, unit in others]) @ anchor / 0.1).log_softmax(0)
        losses.append(-shares[[number == image for number, _ in others]].mean())
    return torch.stack(losses).mean()


@pytest.mark.parametrize("has_clean", [False, True])
def test_rmt(source, batches, monkeypatch, has_clean):
    monkeypatch.setattr("dtape_cli.methods.rmt.augment", altered)
    monkeypatch.setattr(type(source), "features_and_logits", lambda model, x: (model.net[:-1](x), model(x)))
    clean, labels = 1 - batches[0], torch.arange(40) % 4 + 3
    method = build("rmt", source, as_clean(clean, labels) if has_clean else None, momentum=0.9, warm_up=80, lr=0.01,
                   optimiser="sgd")  # fmt: skip
    student, teacher = plain_copy(source), plain_copy(source)
    projector = copy.deepcopy(method.projector) if has_clean else nn.Identity()
    optimiser = torch.optim.SGD([*student.parameters(), *projector.parameters()], 0.01, momentum=0.9, nesterov=True)
    prototypes = torch.stack([student.net[:-1](clean)[labels == label].mean(0).detach() for label in range(3, 7)])
    for rate in (0.005, 0.01) if has_clean else ():
        optimiser.param_groups[0]["lr"] = rate
        descend(optimiser, symmetric(student(clean), teacher(clean).detach()).mean())
        mix_into(teacher, student, 0.9)
    for x in batches[:3]:
        target = teacher(x).detach()
        torch.testing.assert_close(method(x, []), (student(x) + target) / 2)
        loss = (symmetric(student(x), target) + symmetric(student(altered(x)), target)).mean() / 2
        if has_clean:
            features, augmented = student.net[:-1](x), student.net[:-1](altered(x))
            nearest = F.cosine_similarity(features[:, None], prototypes, dim=2).argmax(1)
            loss = loss + pull_together([projector(view) for view in (prototypes[nearest], features, augmented)])
            loss = loss + F.cross_entropy(student(clean), labels)
        descend(optimiser, loss)
        mix_into(teacher, student, 0.9)
    assert_learned_alike(method.student, student, source)
    assert_learned_alike(method.model, teacher, source)


@pytest.mark.parametrize(("name", "options"), [("eata", {}), ("rmt", {"warm_up": 64})])
def test_clean_images_serve_a_reset_and_a_state_alike(tiny_model, images, tmp_path, name, options):
    def make(clean=images[100:]):
        return Adapter(tiny_model, name, clean=clean, clean_labels=torch.arange(100) % 10, **options)

    adapter = make()
    first = [adapter(x) for x in images[:90].split(30)]
    adapter.reset()
    assert torch.equal(adapter(images[:30]), first[0])
    adapter.save(tmp_path / "state")
    resumed = make().load(tmp_path / "state")
    assert torch.equal(torch.cat([resumed(x) for x in images[30:90].split(30)]), torch.cat(first[1:]))
    with pytest.raises(UserError, match="another set of clean images"):
        make(images[:100]).load(tmp_path / "state")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"method": "tent"}, "uses source images"), ({"method": "rmt"}, "needs the labels"),
     ({"method": "rmt", "clean_labels": [0, 1, 10]}, "from 0 to 9")],
)  # fmt: skip
def test_clean_images_that_cannot_serve_are_refused(tiny_model, images, arguments, words):
    with pytest.raises(UserError, match=words):
        Adapter(tiny_model, clean=images[:3], **arguments)


class Attention(nn.LayerNorm):
    pass


@pytest.mark.parametrize(
    ("name", "size", "classes", "is_vit", "expected"),
    [
        ("tent", 32, 10, False, {"optimiser": "adam", "lr": 1e-3}),
        ("tent", 224, 1000, False, {"optimiser": "sgd", "lr": 2.5e-4}),
        ("roid", 224, 1000, True, {"optimiser": "sgd", "lr": 2.5e-4}),
        ("eata", 32, 100, False, {"similarity": 0.1, "fisher_weight": 1}),
        ("eata", 224, 1000, False, {"similarity": 0.05, "fisher_weight": 2000, "lr": 2.5e-4}),
        ("sar", 224, 1000, False, {"lr": 2.5e-4}),
        ("sar", 224, 1000, True, {"lr": 1e-3}),
        ("cotta", 32, 100, False, {"threshold": 0.72, "restore": 0.01}),
        ("cotta", 224, 1000, False, {"threshold": 0.1, "restore": 0.001, "optimiser": "sgd", "lr": 0.01}),
        ("rotta", 224, 1000, True, {"lr": 1e-3}),
        ("rmt", 224, 1000, False, {"optimiser": "sgd", "lr": 0.01}),
    ],
)
def test_defaults_are_those_published_for_the_benchmark(tiny_model, name, size, classes, is_vit, expected):
    tiny_model.size, tiny_model.classes = size, classes
    if is_vit:
        tiny_model.net[1] = Attention(8)
    described = choose_method(name).describe(tiny_model)
    assert described["label"] == name and expected.items() <= described["options"].items()


@pytest.mark.parametrize(("name", "layers"), [("resnet18", 15), ("vit_tiny_patch16_224", 18)])
def test_the_top_layers_stay_frozen(name, layers):
    assert len(lower_normalisation_parameters(timm.create_model(name))) == 2 * layers
