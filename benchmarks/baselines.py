"""The same recipes in plain eager PyTorch, diffusers and torchvision, with no needless work."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as T

from dtape_cli.methods.augmentation import draw_augmentation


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


def augment(x):
    draw = draw_augmentation(x.shape[-1])  # dtape's draws, so that the predictions can be compared
    for name, amount in draw.colours:
        x = getattr(T, f"adjust_{name}")(x, amount)
    x = T.affine(
        T.pad(x, [16], padding_mode="edge"),
        draw.degrees,
        list(draw.shift),
        draw.zoom,
        [0.0],
        InterpolationMode.BILINEAR,
    )
    x = T.center_crop(T.gaussian_blur(x, [5, 5], [draw.blur] * 2), [32])
    x = x.flip(3) if draw.flip else x
    return (x + 0.005 * torch.randn_like(x)).clamp(0, 1)


class MeanTeacher:
    def __init__(self, net):
        net = copy.deepcopy(net).to(memory_format=torch.contiguous_format)
        for layer in net.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean = layer.running_var = None
        self.student, self.teacher, self.anchor = copy.deepcopy(net).requires_grad_(), copy.deepcopy(net), net
        self.optimiser = torch.optim.Adam(self.student.parameters(), lr=1e-3, foreach=False)

    def learn(self, loss):
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        for slow, quick in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.lerp_(quick.detach(), 0.001)

    def cotta(self, x, _):
        if self.anchor(x).softmax(1).amax(1).mean() < 0.92:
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
