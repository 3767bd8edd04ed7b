"""The figures that the D-TAPE paper reports (arXiv 2311.18071), and when ours can be set against them."""

from pathlib import PureWindowsPath
from statistics import fmean
from typing import NamedTuple

from dtape_cli.assets import SAMPLE_NAME
from dtape_cli.datasets.names import CORRUPTIONS
from dtape_cli.diffusion.settings import DDPM
from dtape_cli.experiment.records import Record


def _by_corruption(figures: str) -> dict[str, float]:
    return dict(zip(CORRUPTIONS, map(float, figures.split()), strict=True))


SUDDEN = {  # Table 1
    "source": _by_corruption(
        "72.33 65.71 72.92 46.95 54.33 34.76 42.01 25.09 41.30 26.01 9.31 46.71 26.59 58.45 30.30"
    ),
    "dda": _by_corruption("33.09 30.38 38.18 49.51 33.61 37.94 41.28 19.70 24.18 39.10 11.22 61.24 25.38 30.95 19.47"),
    "tent": _by_corruption("24.79 20.48 28.54 14.54 32.27 16.05 13.88 20.21 20.45 17.77 11.17 15.20 24.06 19.96 25.38"),
    "adacontrast": _by_corruption(
        "29.19 22.5 30.09 13.85 32.82 14.0 12.1 16.47 14.73 14.31 8.04 9.83 22.11 17.76 19.95"
    ),
    "cotta": _by_corruption("24.30 21.43 25.91 11.72 27.90 12.33 10.66 14.84 13.82 12.36 7.54 10.76 18.23 13.61 17.68"),
    "dtape": _by_corruption("19.29 17.19 22.58 11.54 22.73 11.94 10.05 14.13 12.98 12.15 8.17 10.58 16.87 12.70 14.54"),
}
GRADUAL = {  # Table 2
    "source": 43.52,
    "dda": 33.02,
    "tent": 24.56,
    "adacontrast": 15.78,
    "cotta": 13.99,
    "dtape": 13.09,
}
ABLATIONS = {  # Table 3
    "dtape(conditional=False, averaging=False)": 23.68,
    "dtape(conditional=False)": 16.02,
    "dtape(averaging=False)": 16.03,
}
A_DISTANCE = {  # Table 4
    "corrupted": _by_corruption("1.17 1.12 1.36 0.95 0.60 0.75 0.79 1.51 1.39 0.99 1.65 1.29 0.70 1.21 0.58"),
    "projected": _by_corruption("0.42 0.43 0.55 0.92 0.50 0.65 0.73 1.48 1.36 1.00 1.62 1.31 0.60 0.85 0.50"),
}
FAITHFUL_SAMPLERS = {"dtape": "paper", "dda": "dda"}


class PaperFigure(NamedTuple):
    mean: float
    comparable: bool


def _is_the_papers_set_up(record: Record, corruptions: list[str]) -> bool:
    stream, projection, classifier = record["stream"], record["projection"], record["classifier"]
    protocol = (
        corruptions,
        stream["count"],
        stream["batch_size"],
        stream["rounds"],
        stream["order"],
    )
    model = (classifier["name"], classifier["size"], set(classifier["mean"]), set(classifier["std"]))
    sampler = projection and (projection["label"], projection["diffusion"])
    faithful = FAITHFUL_SAMPLERS.get(record["method"]["name"])
    return bool(
        stream["official"]
        and protocol == (list(CORRUPTIONS), 10_000, 200, 1, "standard")
        and model == ("robustbench:Standard", 32, {0}, {1})
        and sampler == (faithful and (faithful, DDPM))
    )


def _is_cifar10(stream: Record) -> bool:
    """The benchmark, a part of it under its name, or the sample that imitates it."""
    return bool(stream.get("official")) or PureWindowsPath(stream["data"]).name in ("CIFAR-10-C", SAMPLE_NAME)


def paper_figure(record: Record, row: str) -> PaperFigure | None:
    """The paper's mean over the same corruptions, for a method's label or a side of the A-distance."""
    stream = record["stream"]
    corruptions = list(dict.fromkeys(name for name, _ in stream["shifts"]))
    is_hardest = all(severity == 5 for _, severity in stream["shifts"])
    is_complete = set(corruptions) == set(CORRUPTIONS)
    if not set(corruptions) <= set(CORRUPTIONS) or not _is_cifar10(stream):
        return None
    if record["kind"] == "adistance":  # the paper does not say how it measured these
        return PaperFigure(fmean(A_DISTANCE[row][name] for name in corruptions), False) if is_hardest else None
    mean = None
    if stream["setting"] == "sudden" and is_hardest and row in SUDDEN:
        mean = fmean(SUDDEN[row][name] for name in corruptions)
    elif stream["setting"] == "sudden" and is_hardest and is_complete:
        mean = ABLATIONS.get(row)
    elif stream["setting"] == "gradual" and is_complete:
        mean = GRADUAL.get(row)
    return None if mean is None else PaperFigure(mean, _is_the_papers_set_up(record, corruptions))
