"""One function, written in the many ways that people write PyTorch. Tests load these as users' files."""

import threading
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint


class Plain(nn.Module):
    def __init__(self, channels=3):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(channels, 6, 4, 4), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(2))
        self.head = nn.Linear(24, 10)

    def forward(self, x):
        return self.head(self.body(x).flatten(1))


class InPlace(Plain):
    def forward(self, x):
        x = x.view(len(x), -1).view(x.shape)
        return super().forward(x.mul_(2) / 2)


class Checkpointed(Plain):
    is_reentrant = False

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=self.is_reentrant).flatten(1))


class Reentrant(Checkpointed):
    is_reentrant = True


class Squeezing(Plain):
    def forward(self, x):
        return super().forward(x).squeeze()


class WithLogits(Plain):
    def forward(self, x):
        return SimpleNamespace(logits=super().forward(x))


class AsDictionary(Plain):
    def forward(self, x):
        return {"logits": super().forward(x)[..., None, None], "loss": None}


class OwnTrain(Plain):
    def train(self, mode=True):
        super().train(mode)


def closure():
    net = Plain()
    inner = net.forward
    net.forward = lambda x: inner(x) * torch.ones(())
    return net


def closures_within():
    """In a hook, a list, a tuple and a default."""
    net = Plain()
    steps = [lambda x: net.body(x).flatten(1)]
    net.listed, net.paired = steps, (lambda x, head=lambda features: net.head(features): head(x),)
    net.forward = lambda x: net.listed[0](x)
    net.register_forward_hook(lambda _, __, features: net.paired[0](features))
    return net


SAME_FUNCTION = (
    "InPlace",
    "Checkpointed",
    "Reentrant",
    "Squeezing",
    "WithLogits",
    "AsDictionary",
    "OwnTrain",
    "closure",
    "closures_within",
)


def grey():
    return Plain(channels=1)


def pruned():
    net = Plain()
    prune.l1_unstructured(net.body[0], "weight", 0.7)
    net.head = nn.utils.parametrizations.weight_norm(net.head)
    return net


def convolutional_head():
    gate = nn.Sequential(nn.Conv2d(3, 6, 4, 4), nn.InstanceNorm2d(6, affine=True), nn.Linear(8, 8))
    return nn.Sequential(gate, nn.Conv2d(6, 10, 1), nn.AdaptiveAvgPool2d(1))


def lazy():
    return nn.Sequential(nn.LazyConv2d(4, 8, 8), nn.Flatten(), nn.LazyBatchNorm1d(), nn.LazyLinear(10)).double()


class ChannelsLastNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def tokens():
    return nn.Sequential(nn.Flatten(1, 2), nn.Linear(32, 4), ChannelsLastNorm(4), nn.Flatten(), nn.Linear(384, 10))


OTHER_FUNCTIONS = ("grey", "pruned", "convolutional_head", "lazy", "tokens", "new_head")


class Listed(Plain):
    def __init__(self):
        super().__init__()
        self.layers = [nn.BatchNorm2d(3).eval()]

    def forward(self, x):
        return super().forward(self.layers[0](x))


class Locked(Plain):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class WithoutGradients(Plain):
    @torch.no_grad()
    def forward(self, x):
        return super().forward(x)


class Pair(Plain):
    def forward(self, x):
        return super().forward(x), self.body(x)


def sigmoid():
    return nn.Sequential(Plain(), nn.Sigmoid())


def headless():
    net = Plain()
    net.head = nn.Identity()
    return nn.Sequential(net)


def new_head():
    return nn.Sequential(headless(), nn.Linear(24, 10))


def broken():
    return Plain(channels="three")
