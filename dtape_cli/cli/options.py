"""Options that several commands share, in groups. A command takes a group as one argument."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from dtape_cli.limits import LARGEST_SIZE
from dtape_cli.method_names import METHODS

GROUPS = {  # of the help. Other options come first, as the command's own
    "Data": "data corruption severity limit file_list shuffle bit_depth",
    "Labels and classes": "labels to_label classes class_subset no_labels",
    "Classifier": "model weights size crop interpolation mean std classifier_precision",
    "Results": "predictions top_k restored save_model state gallery",
    "Method": "method lr conditional averaging option clean",
    "Stream": "setting order rounds seeds batch_size",
    "Projection": "diffusion projection_seed precision compile no_project",
    "Sampler": "sampler start steps scale guidance alpha norm level overshoot sigma",
    "General": "workdir device shard seed json force yes help",
}

Force = Annotated[bool, Option("--force", help="Overwrite what is there.")]
Workdir = Annotated[Path | None, Option(metavar="DIR", help="The workspace. Default: $DTAPE_WORKDIR, else ./data.")]
Device = Annotated[str | None, Option(metavar="NAME", help="auto (default), cpu, cuda, cuda:N or mps.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Only N images, of each corruption.")]
Seed = Annotated[
    int | None, Option(min=0, metavar="N", help="For order and augmentation, not for projections. Default: 0.")
]
Size = Annotated[
    int | None, Option(min=4, max=LARGEST_SIZE, metavar="N", help="Side of the images. Default: the model's.")
]
Crop = Annotated[
    float | None,
    Option(
        min=0.1, max=1, metavar="SHARE", help="Of the resized side that is kept, as in 0.875. Default: the model's."
    ),
]
Interpolation = Annotated[
    str | None, Option(metavar="NAME", help="bilinear, bicubic, nearest, box or lanczos. Default: the model's.")
]
BitDepth = Annotated[
    int | None, Option(min=1, max=32, metavar="N", help="Of deep images. Default: from the whole set's values.")
]
Gallery = Annotated[bool, Option("--gallery", help="Keep a few of your images in the workspace, for the HTML report.")]
Corruptions = Annotated[list[str] | None, Option("--corruption", metavar="NAME", help="Repeatable. Default: all 15.")]
Setting = Annotated[str, Option(metavar="NAME", help="sudden, gradual, reset, mixed or correlated.")]
BatchSize = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Images a step. Default: 200. Above 64 pixels: 32, or 64 on a benchmark."),
]
Shard = Annotated[str, Option(metavar="I/N", help="Only share I (from 0) of N, for job arrays.")]
Seeds = Annotated[
    int, Option(min=1, max=1000, metavar="N", help="Repeat with N seeds from --seed up, each with its own order.")
]
NoProject = Annotated[bool, Option("--no-project", help="Refuse to project what the cache lacks.")]
Clean = Annotated[Path | None, Option(metavar="PATH", help="The clean images. Known data finds its own.")]
KNOWN_METHODS = f"{', '.join(METHODS)} or FILE.py:CLASS"
MethodName = Annotated[
    str | None, Option("--method", metavar="NAME", help=f"{KNOWN_METHODS}. Default: that of `dtape adapt`.")
]


@dataclass
class Common:
    workdir: Workdir = None
    json: Json = False
    device: Device = None
    seed: Seed = None
    yes: Yes = False


@dataclass
class DataOptions:
    data: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="A folder of images, .npy, .npz, or a benchmark's folder. Default: the embedded sample.",
        ),
    ] = None
    corruption: Corruptions = None
    severity: Annotated[list[int] | None, Option(metavar="N", help="1 to 5, repeatable. Default: 5.")] = None
    limit: Limit = None
    file_list: Annotated[
        Path | None, Option(metavar="FILE", help="Only these images, in this order: one path a line.")
    ] = None
    shuffle: Annotated[
        bool | None,
        Option("--shuffle/--no-shuffle", help="Default: yes, unless a benchmark's classes are mixed."),
    ] = None
    classes: Annotated[Path | None, Option(metavar="FILE", help="The model's class names, in output order.")] = None
    bit_depth: BitDepth = None
    no_labels: Annotated[bool, Option("--no-labels", help="Ignore labels and class folders.")] = False


@dataclass
class FramingOptions:
    """What settles the pixels that a classifier gets."""

    model: Annotated[
        str | None,
        Option(
            metavar="SPEC", help="FILE.py:FACTORY, timm:NAME, torchvision:NAME, hf:NAME, robustbench:NAME or embedded."
        ),
    ] = None
    weights: Annotated[Path | None, Option(metavar="FILE", help="A checkpoint for the model.")] = None
    size: Size = None
    crop: Crop = None
    interpolation: Interpolation = None


@dataclass
class ModelOptions(FramingOptions):
    mean: Annotated[str | None, Option(metavar="R,G,B", help="Subtracted from images in [0, 1].")] = None
    std: Annotated[str | None, Option(metavar="R,G,B", help="Then divided by.")] = None
    class_subset: Annotated[
        str | None, Option(metavar="FILE|data", help="Only these classes can be predicted: a list, or the data's.")
    ] = None
    classifier_precision: Annotated[
        str, Option(metavar="NAME", help="fp32, bf16, or auto: bf16 for the costly methods, where it is fast.")
    ] = "auto"


@dataclass
class ProjectionOptions:
    diffusion: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="photo, a folder from `dtape train`, or a diffusers model. "
            "Default: photo; at 32 pixels, google/ddpm-cifar10-32.",
        ),
    ] = None
    projection_seed: Annotated[int | None, Option(min=0, metavar="N", help="For the diffusion noise. Default: 0.")] = (
        None
    )
    precision: Annotated[
        str | None, Option(metavar="NAME", help="Of the UNet: auto (default), fp32, fp16, bf16 or int8.")
    ] = None
    compile: Annotated[
        bool | None, Option("--compile/--no-compile", help="torch.compile the UNet. Default: for long GPU jobs.")
    ] = None


@dataclass
class SamplerOptions:
    sampler: Annotated[
        str | None, Option(metavar="NAME", help="fast (default), restore, paper, ilvr, dda or blur.")
    ] = None
    start: Annotated[
        int | None,
        Option("--start", "--timestep", metavar="T", help="paper, ilvr, dda: the timestep to noise the input to."),
    ] = None  # torchrun takes --start for a short form of its own option
    steps: Annotated[int | None, Option(metavar="N", help="paper, ilvr, dda: the steps from there.")] = None
    scale: Annotated[int | None, Option(metavar="D", help="The low-pass filter's factor.")] = None
    guidance: Annotated[float | None, Option(metavar="W", help="paper, dda: the gradient's weight.")] = None
    alpha: Annotated[float | None, Option(metavar="A", help="The guided sample's share of the blend.")] = None
    norm: Annotated[str | None, Option(metavar="NAME", help="paper: l2 or squared.")] = None
    level: Annotated[float | None, Option(metavar="S", help="fast, restore: the least noise level.")] = None
    overshoot: Annotated[
        float | None, Option(metavar="X", help="fast, restore: the noise assumed, over the noise there.")
    ] = None
    sigma: Annotated[float | None, Option(metavar="S", help="blur: the Gaussian's width.")] = None


@dataclass
class MethodOptions:
    method: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help=f"{KNOWN_METHODS}. Repeatable. Default: dtape-plus; for the paper's experiment, dtape.",
        ),
    ] = None
    lr: Annotated[
        float | None,
        Option(
            metavar="RATE",
            help="Learning rate; for dtape-plus, in median weights. Default: by method and model.",
        ),
    ] = None
    conditional: Annotated[
        bool | None, Option("--conditional/--no-conditional", help="dtape: keep the original where it is surer.")
    ] = None
    averaging: Annotated[
        bool | None, Option("--averaging/--no-averaging", help="dtape: average the two views' logits.")
    ] = None
    option: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE", help="An option of the method. A list, as in lr=1e-3,1e-4, tries each. Repeatable."
        ),
    ] = None
    clean: Annotated[
        Path | None, Option(metavar="PATH", help="eata, rmt: images like those that the classifier was trained on.")
    ] = None
