"""How a model's owner prepares its images, from the configuration that the model carries."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dtape_cli.datasets.pixels import INTERPOLATIONS, Framing
from dtape_cli.errors import UserError, explained

Stated = dict[str, Any]  # any of size, mean, std, the fields of a Framing, and class_names

IMAGENET = "imagenet"  # as class_names: the thousand classes of ImageNet
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Preprocessing:
    size: int
    mean: list[float]
    std: list[float]
    framing: Framing

    @classmethod
    def of(cls, stated: Stated) -> "Preprocessing":
        framing = Framing.of(stated)
        return cls(stated["size"], list(stated.get("mean", [0.0])), list(stated.get("std", [1.0])), framing)

    def describe(self) -> Stated:
        """The usual framing goes unsaid, so that records from before it could be chosen name the same runs."""
        plain = {"size": self.size, "mean": self.mean, "std": self.std}
        return plain if self.framing == Framing() else plain | asdict(self.framing)

    def in_full(self) -> Stated:
        return self.describe() | asdict(self.framing)

    def __str__(self) -> str:
        framing = self.framing
        resize = "squashed" if framing.squash else "short side"
        words = f"{self.size} pixels ({resize} to {framing.resized(self.size)}, {framing.interpolation}, centre crop)"
        if any(self.mean) or any(value != 1 for value in self.std):
            return f"{words}, mean {as_option(self.mean)}, std {as_option(self.std)}"
        return f"{words}, values in [0, 1] with no normalisation"


def as_option(values: Any) -> str:
    return ",".join(f"{value:.4g}" for value in values)


def _square(sides: Any) -> int:
    if sides[-1] != sides[-2]:
        raise UserError(f"The model takes {sides[-2]} x {sides[-1]} pixels, and dtape runs square images only.")
    return int(sides[-1])


def _from_timm(net: Any) -> Stated:
    config = net.pretrained_cfg
    sides = getattr(getattr(net, "patch_embed", None), "img_size", None) or config["input_size"]
    if config.get("crop_mode", "center") not in ("center", "squash"):
        raise UserError(f"The model's crop mode is '{config['crop_mode']}', which dtape does not have.")
    stated = {"size": _square(sides), "crop": config.get("crop_pct") or 0.875}
    stated |= {key: config[key] for key in ("mean", "std", "interpolation") if config.get(key)}
    stated["squash"] = config.get("crop_mode") == "squash"
    if config.get("label_names") or config.get("num_classes") == 1000:
        stated["class_names"] = config.get("label_names") or IMAGENET
    return stated


def _from_transformers(net: Any) -> Stated:
    from transformers import AutoImageProcessor

    names = [name for _, name in sorted(net.config.id2label.items())]
    stated: Stated = {} if names[0] == "LABEL_0" else {"class_names": names}
    try:
        processor = AutoImageProcessor.from_pretrained(net.name_or_path, trust_remote_code=False).to_dict()
    except (OSError, ValueError):  # saved without its processor
        return stated
    sides = processor["size"]
    resized = sides.get("shortest_edge") or _square([sides["height"], sides["width"]])
    size = processor["crop_size"]["height"] if processor.get("do_center_crop") else resized
    stated |= {"size": size, "crop": size / resized, "squash": not sides.get("shortest_edge"), "rounds_down": True}
    if processor.get("crop_pct"):  # ConvNeXt's processor, which squashes from 384 pixels up
        stated |= {"crop": processor["crop_pct"]} if size < 384 else {"squash": True}
    stated["interpolation"] = next(name for name, code in INTERPOLATIONS.items() if code == processor["resample"])
    if processor.get("do_normalize"):
        stated |= {"mean": processor["image_mean"], "std": processor["image_std"]}
    return stated


def _own_configuration(net: nn.Module) -> Stated:
    with explained("The model's configuration cannot be read", "Return the plain nn.Module without it."):
        if isinstance(getattr(net, "pretrained_cfg", None), dict) and "input_size" in net.pretrained_cfg:  # type: ignore[operator]
            return _from_timm(net)
        if getattr(net, "name_or_path", None) and hasattr(getattr(net, "config", None), "id2label"):
            return _from_transformers(net)
    return {}


@torch.no_grad()
def _passes_images_on(net: nn.Module, inner: nn.Module, size: int) -> bool:
    """Whether `inner` gets the values that `net` was given, and not ones that it has normalised."""
    first = next((layer for layer in inner.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is None:
        return True
    seen: list[Tensor] = []
    grey = 0.3
    hook = first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with hook, suppress(Exception):  # inspection will say why it fails
        net(first.weight.new_full((2, first.in_channels, size, size), grey))
    return not seen or abs(float(seen[0].median()) - grey) < 1e-3


def stated_by(net: nn.Module) -> Stated:
    """From a timm or transformers model, even inside the user's own wrapper."""
    net.eval()
    for inner in net.modules():
        stated = _own_configuration(inner)
        if "mean" in stated and inner is not net and not _passes_images_on(net, inner, stated["size"]):
            return stated | {"mean": [0.0], "std": [1.0]}
        if stated:
            return stated
    return {}
