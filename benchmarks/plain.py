"""A plain script that adapts a timm model to a folder of JPEGs, and prints the seconds that its loop took."""

import argparse
import time
from collections import OrderedDict
from functools import partial

import timm
import torch
from torchvision import datasets, transforms

from benchmarks.baselines import MeanTeacher, NormLearner
from dtape_cli.allocator import tune_allocator
from dtape_cli.classifiers.statistics import TOP_LAYERS

WORKERS = 2


def plain_model(name, device):
    net = timm.create_model(name, pretrained=True).eval().requires_grad_(False)
    normalise = transforms.Normalize(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
    return torch.nn.Sequential(OrderedDict(normalise=normalise, net=net)).to(device)


def plain_step(method, net):
    if method == "source":
        return net
    if method == "cotta":
        return partial(MeanTeacher(net).cotta, threshold=0.1)
    if method == "sar":
        return NormLearner(net, lambda name: not TOP_LAYERS.search(name.removeprefix("net."))).sar
    return getattr(NormLearner(net), method)


def main(make_step=plain_step):
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("method", "model", "folder", "device"):
        parser.add_argument(name)
    parser.add_argument("--tune-allocator", action="store_true")
    options = parser.parse_args()
    if options.tune_allocator:
        tune_allocator()
    step = make_step(options.method, plain_model(options.model, options.device))
    images = datasets.ImageFolder(options.folder, transforms.ToTensor())
    started = time.perf_counter()
    for x, _ in torch.utils.data.DataLoader(images, 64, num_workers=WORKERS):
        step(x.to(options.device)).argmax(1).cpu()
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main()
