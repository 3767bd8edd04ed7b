"""The same recipes in plain eager PyTorch, diffusers and torchvision, with no needless work."""

import copy
import math

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as T

from dtape_cli.methods.augmentation import draw_augmentation
from dtape_cli.methods.losses import symmetric_cross_entropy
from dtape_cli.methods.roid import soft_likelihood_ratio

MARGIN = 0.4 * math.log(1000)


def lowpass(x):
    return F.interpolate(
        F.interpolate(x, scale_factor=0.25, mode="bicubic", antialias=True), scale_factor=4, mode="bicubic"
    )


@torch.no_grad()
def fast(unet, alphas_bar, x0, noise):
    band = (x0[..., ::2, ::2] - x0[..., ::2, 1::2] - x0[..., 1::2, ::2] + x0[..., 1::2, 1::2]) / 2
    own = (1.5 * (band - band.mean(1, keepdim=True)).square().mean((1, 2, 3), keepdim=True)).sqrt()
    total = own.clamp_min(0.22)
    t = (((1 - alphas_bar) / alphas_bar).sqrt() - total.view(-1, 1)).abs().argmin(1)
    signal = alphas_bar[t].view(-1, 1, 1, 1)
    x = signal.sqrt() * (x0 + (total**2 - own**2).sqrt() * noise)
    estimate = ((x - (1 - signal).sqrt() * unet(x, t).sample) / signal.sqrt()).clamp(-1, 1)
    return estimate + 0.9 * lowpass(x0 - estimate)


def paper(unet, scheduler, x0, steps):
    scheduler.set_timesteps(timesteps=list(range(steps - 1, -1, -1)))
    x = scheduler.add_noise(x0, torch.randn_like(x0), scheduler.timesteps[0])
    for t in scheduler.timesteps:
        x = x.detach().requires_grad_()
        step = scheduler.step(unet(x, t).sample, t, x)
        (gradient,) = torch.autograd.grad((x0 - step.pred_original_sample).flatten(1).norm(dim=1).sum(), x)
        x = step.prev_sample - 0.1 * gradient
    return x.detach()


def augment(x, plain=False):
    side = x.shape[-1]
    draw = draw_augmentation(side)  # dtape's draws, so that the predictions can be compared
    for name, amount in draw.colours:
        x = getattr(T, f"adjust_{name}")(x, amount)
    x = T.pad(x, [side // 2], padding_mode="reflect" if plain else "edge")
    x = T.affine(x, draw.degrees, list(draw.shift), draw.zoom, [0.0], InterpolationMode.BILINEAR)
    if not plain:
        x = T.gaussian_blur(x, [5, 5], [draw.blur] * 2)
    x = T.center_crop(x, [side])
    x = x.flip(3) if draw.flip else x
    return x if plain else (x + 0.005 * torch.randn_like(x)).clamp(0, 1)


def with_batch_statistics(net):
    net = copy.deepcopy(net).to(memory_format=torch.contiguous_format).requires_grad_(False)
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean = layer.running_var = None
    return net


def entropy(logits):
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


class NormLearner:
    """At ImageNet-C's settings."""

    def __init__(self, net, is_trained=lambda name: True):
        self.net, self.trend = with_batch_statistics(net), None
        kinds = nn.BatchNorm2d | nn.LayerNorm
        layers = [layer for name, layer in self.net.named_modules() if isinstance(layer, kinds) and is_trained(name)]
        self.trained = [weights.requires_grad_() for layer in layers for weights in layer.parameters()]
        self.source = [weights.detach().clone() for weights in self.trained]
        self.optimiser = torch.optim.SGD(self.trained, 2.5e-4, momentum=0.9, nesterov=True)

    def learn(self, loss):
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()

    def tent(self, x):
        logits = self.net(x)
        self.learn(entropy(logits).mean())
        return logits

    def eata(self, x):
        logits = self.net(x)
        entropies, probabilities = entropy(logits), logits.detach().softmax(1)
        kept = entropies < MARGIN
        if self.trend is not None:
            kept &= F.cosine_similarity(self.trend[None], probabilities) < 0.05
        if kept.any():
            newest = probabilities[kept].mean(0)
            self.trend = newest if self.trend is None else newest.lerp(self.trend, 0.9)
            self.learn(((MARGIN - entropies.detach()).exp() * entropies)[kept].mean())
        return logits

    def sar(self, x):
        logits = self.net(x)
        kept = entropy(logits) < MARGIN
        gradients = torch.autograd.grad(entropy(logits)[kept].mean(), self.trained)
        length = torch.nn.utils.get_total_norm(gradients) + 1e-12
        for weights, gradient in zip(self.trained, gradients, strict=True):
            weights.data += 0.05 * gradient / length
        entropies = entropy(self.net(x))[kept]
        self.optimiser.zero_grad()
        entropies[entropies < MARGIN].mean().backward()
        for weights, gradient in zip(self.trained, gradients, strict=True):
            weights.data -= 0.05 * gradient / length
        self.optimiser.step()
        return logits

    def roid(self, x):
        logits = self.net(x)
        probabilities = logits.detach().softmax(1)
        self.trend = torch.full_like(probabilities[0], 1e-3) if self.trend is None else self.trend
        diversity = 1 - F.cosine_similarity(self.trend[None], probabilities)
        self.trend = probabilities.mean(0).lerp(self.trend, 0.9)
        scaled = [(one - one.min()) / (one.max() - one.min()) for one in (diversity, -entropy(logits.detach()))]
        kept = diversity >= diversity.mean()
        losses = soft_likelihood_ratio(logits[kept])
        losses = losses + symmetric_cross_entropy(logits[kept], self.net(augment(x[kept], plain=True)))
        self.learn(((3 * scaled[0] * scaled[1]).exp()[kept] * losses).sum() / len(x))
        for weights, source in zip(self.trained, self.source, strict=True):
            weights.data.lerp_(source, 0.01)
        return logits


class MeanTeacher:
    def __init__(self, net):
        net = with_batch_statistics(net)
        self.student, self.teacher, self.anchor = copy.deepcopy(net).requires_grad_(), copy.deepcopy(net), net
        self.optimiser = torch.optim.Adam(self.student.parameters(), lr=1e-3, foreach=False)

    def learn(self, loss):
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        for slow, quick in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.lerp_(quick.detach(), 0.001)

    def cotta(self, x, _=None, threshold=0.92):
        if self.anchor(x).softmax(1).amax(1).mean() < threshold:
            target = torch.stack([self.teacher(augment(x)) for _ in range(32)]).mean(0)
        else:
            target = self.teacher(x)
        self.learn(F.cross_entropy(self.student(x), target.softmax(1)))
        for quick, source in zip(self.student.parameters(), self.anchor.parameters(), strict=True):
            quick.data = torch.where(torch.rand_like(source) < 0.01, source, quick.data)
        return target

    def dtape(self, x, g):
        of_x, of_g = self.teacher(x), self.teacher(g)
        keep = (of_x.softmax(1).amax(1) > of_g.softmax(1).amax(1))[:, None]
        target, loss = torch.where(keep, of_x, (of_x + of_g) / 2), 0
        for original, projected in ((x, g), (augment(x), augment(g))):
            of_x, of_g = self.student(original), self.student(projected)
            loss = loss + F.cross_entropy(torch.where(keep, of_x, (of_x + of_g) / 2), target.softmax(1)) / 2
        self.learn(loss)
        return target
