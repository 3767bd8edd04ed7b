"""From a command's options and the workspace's defaults to the objects that do the work."""

import json
import math
import sys
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dtape_cli.allocator import keep_freed_memory
from dtape_cli.assets import EMBEDDED
from dtape_cli.cache.projector import Projector
from dtape_cli.cli.options import Common, DataOptions, MethodOptions, ModelOptions, ProjectionOptions, SamplerOptions
from dtape_cli.cli.output import ask, can_ask
from dtape_cli.datasets.base import Dataset, Shift, Source
from dtape_cli.datasets.classes import resolve_classes
from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.datasets.opening import open_source
from dtape_cli.diffusion.settings import DEFAULT_DIFFUSION, PLUS_VIEWS, Fast, Sampler, make_sampler, parse_precision
from dtape_cli.errors import UserError
from dtape_cli.experiment.streams import Stream, default_batch_size, select_shifts
from dtape_cli.progress import log
from dtape_cli.workspace import KEYS, Workspace

if TYPE_CHECKING:
    import torch

    from dtape_cli.classifiers.loading import LoadedClassifier
    from dtape_cli.experiment.run import Run
    from dtape_cli.methods.registry import MethodChoice

# Defaults that describe the workspace's own model or data, and so do not apply to another.
TIED_DEFAULTS = {"model": ("weights", "size", "mean", "std"), "data": ("clean", "classes")}


def _parse_channels(name: str, text: str) -> list[float]:
    with suppress(ValueError):
        values = [float(part) for part in text.strip("[]() ").replace(",", " ").split()]
        if len(values) in (1, 3) and all(math.isfinite(v) and v <= 1 and (v > 0 or name == "mean") for v in values):
            return values
    raise UserError(f"--{name} is '{text}'. Give one number or three, for images in [0, 1]: --{name} 0.5,0.4,0.4.")


def parse_method_options(options: MethodOptions) -> dict[str, Any]:
    given = {key: value for key in ("lr", "conditional", "averaging") if (value := getattr(options, key)) is not None}
    for pair in options.option or ():
        key, equals, text = pair.partition("=")
        if not equals:
            raise UserError(f"--option {pair} has no value. Write --option KEY=VALUE.")
        key = key.replace("-", "_")
        try:
            given[key] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            given[key] = text
    return given


@dataclass
class Job:
    common: Common
    data: DataOptions = field(default_factory=DataOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    projection: ProjectionOptions = field(default_factory=ProjectionOptions)
    sampling: SamplerOptions = field(default_factory=SamplerOptions)
    only_defaults: Collection[str] = tuple(KEYS)  # the keys of dtape.toml that apply

    def __post_init__(self) -> None:
        keep_freed_memory()
        self.workspace = Workspace.at(self.common.workdir)
        self.defaults = {key: value for key, value in self.workspace.defaults.items() if key in self.only_defaults}
        for key, given in (("model", self.model.model), ("data", self.data.data)):
            for tied in TIED_DEFAULTS[key] if given and key in self.defaults else ():
                self.defaults.pop(tied, None)
        for name in ("common", "data", "model", "projection", "sampling"):
            unset = [
                key for key, value in asdict(getattr(self, name)).items() if value is None and key in self.defaults
            ]
            setattr(self, name, replace(getattr(self, name), **{key: self.defaults[key] for key in unset}))
        self.seed = self.common.seed or 0
        if self.common.device not in (None, "auto", "cpu"):
            _ = self.device  # a wrong one is an error even where the cache has everything

    @cached_property
    def device(self) -> "torch.device":
        from dtape_cli.devices import choose_device

        return choose_device(self.common.device or "auto")

    @cached_property
    def source(self) -> Source:
        return open_source(self.data.data or EMBEDDED, with_labels=not self.data.no_labels)

    def shifts(self, setting: str = "sudden") -> list[Shift]:
        return select_shifts(self.source, setting, self.data.corruption or (), self.data.severity or ())

    def dataset(self, size: int) -> Dataset:
        return Dataset(self.source, size, self.data.limit, self.data.shuffle)

    @cached_property
    def classifier(self) -> "LoadedClassifier":
        options = self.model
        if options.model is None and not self.source.corruptions:
            raise UserError(
                f"{self.source.name} is your own data, so it needs your classifier. Give --model FILE.py:FACTORY, "
                f"timm:NAME or torchvision:NAME; --model {EMBEDDED} is the CIFAR-10 one."
            )
        from dtape_cli.classifiers.loading import load_classifier

        overrides: dict[str, Any] = {"size": options.size} if options.size else {}
        overrides |= {key: _parse_channels(key, text) for key in ("mean", "std") if (text := getattr(options, key))}
        with redirect_stdout(sys.stderr):  # the user's code may print
            return load_classifier(
                options.model or EMBEDDED, options.weights, overrides, self.workspace.models, self.device
            )

    def confirm_long_job(self) -> None:
        if can_ask() and not self.common.yes:
            ask("Go on?")
            self.common.yes = True

    @cached_property
    def projector(self) -> Projector:
        options = self.projection
        diffusion = options.diffusion or DEFAULT_DIFFUSION
        return Projector(
            self.workspace.projections,
            self.workspace.engines,
            str(Path(diffusion).resolve()) if Path(diffusion).is_dir() else diffusion,
            seed=options.projection_seed or 0,
            precision=parse_precision(options.precision),
            device=self.common.device or "auto",
            compile=options.compile,
            confirm_long_job=self.confirm_long_job,
        )

    @cached_property
    def chosen_sampler(self) -> Sampler | None:
        given = {key: value for key, value in asdict(self.sampling).items() if value is not None}
        return make_sampler(given.pop("sampler", Fast.name), **given) if given else None

    def samplers(self, declared: Sequence[Sampler] = (Fast(),)) -> list[Sampler]:
        """A sampler that the user chose takes the place of all that a method declares."""
        return [self.chosen_sampler] if declared and self.chosen_sampler else list(declared)

    def default_samplers(self) -> list[Sampler]:
        """Those of the default method, known without importing it."""
        return self.samplers((Fast(),) if self.source.corruptions else PLUS_VIEWS)

    def method(self, name: str | None, options: dict[str, Any] | None = None) -> "MethodChoice":
        from dtape_cli.methods.registry import choose_method

        with redirect_stdout(sys.stderr):
            return choose_method(name or self.defaults.get("method") or self._default_method(), options)

    def _default_method(self) -> str:
        if not self.chosen_sampler and self.projector.identity.size != self.classifier.size:
            log.info(
                f"The classifier takes {self.classifier.size} pixels and the diffusion model another size, so the "
                "default method is plus-direct, without projection. --diffusion can name a model of that size."
            )
            return "plus-direct"
        return "dtape" if self.source.corruptions else "dtape-plus"

    def projection_size(self, samplers: Sequence[Sampler]) -> int:
        """For commands that load no classifier."""
        return self.projector.identity.size if any(s.passes for s in samplers) else self.model.size or CIFAR_SIZE

    def require_matching_size(self, samplers: Sequence[Sampler], size: int) -> None:
        if any(sampler.passes for sampler in samplers) and (own := self.projector.identity.size) != size:
            raise UserError(
                f"The classifier takes {size} pixels, and {self.projector.diffusion} projects {own}. Give --diffusion "
                f"a model of {size} pixels, or use a method without projection, such as plus-direct."
            )

    def announce(
        self, samplers: Sequence[Sampler], classifier: "LoadedClassifier | None" = None, **more: object
    ) -> None:
        sampler = " + ".join(sampler.label for sampler in samplers) or "none"
        sampler += f" on {self.projector.diffusion}" if any(sampler.passes for sampler in samplers) else ""
        parts = {"data": self.source.name, "classifier": classifier.name if classifier else "none", "sampler": sampler}
        log.info("; ".join(f"{key}: {value}" for key, value in (parts | more).items()))

    @cached_property
    def _classified(self) -> tuple[Dataset, Any, dict[int, str]]:
        loaded, dataset = self.classifier, self.dataset(self.classifier.size)
        with_labels = not self.data.no_labels
        labels, names = resolve_classes(
            self.source, loaded.model.classes, self.data.classes, loaded.class_names, with_labels
        )
        return dataset, None if labels is None else labels[dataset.rows], names

    def run(
        self,
        method: "MethodChoice",
        samplers: Sequence[Sampler],
        setting: str,
        batch_size: int | None,
        order: str = "standard",
        rounds: int = 1,
        seed: int | None = None,
    ) -> "Run":
        from dtape_cli.experiment.learner import uses_bf16
        from dtape_cli.experiment.run import Run

        dataset, labels, names = self._classified
        self.require_matching_size(samplers, self.classifier.size)
        size = batch_size or self.defaults.get("batch_size", default_batch_size(dataset.size))
        played = Stream(
            self.shifts(setting), setting, order, rounds, size, dataset.shuffled, self.seed if seed is None else seed
        )
        bf16 = uses_bf16(self.model.classifier_precision, method, self.device)
        return Run(
            self.workspace, dataset, labels, names, played, self.classifier, method, samplers, self.projector, bf16
        )
