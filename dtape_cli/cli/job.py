"""From a command's options and the workspace's defaults to the objects that do the work."""

import sys
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dtape_cli.allocator import keep_freed_memory
from dtape_cli.assets import EMBEDDED
from dtape_cli.cache.projector import Projector
from dtape_cli.cli.options import Common, DataOptions, ModelOptions, ProjectionOptions, SamplerOptions
from dtape_cli.cli.output import ask, can_ask
from dtape_cli.cli.parsing import applicable_defaults, parse_preprocessing
from dtape_cli.datasets.base import Dataset, Shift, Source
from dtape_cli.datasets.class_names import read_class_names
from dtape_cli.datasets.classes import Classes, resolve_classes
from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.datasets.opening import open_source
from dtape_cli.datasets.pixels import Framing
from dtape_cli.diffusion.settings import DEFAULT_DIFFUSION, PLUS_VIEWS, Fast, Sampler, make_sampler, parse_precision
from dtape_cli.errors import UserError
from dtape_cli.experiment.streams import Stream, default_batch_size, select_shifts
from dtape_cli.files import require_outside
from dtape_cli.progress import log
from dtape_cli.user_code import is_file_spec, split_spec
from dtape_cli.workspace import KEYS, Workspace

if TYPE_CHECKING:
    import torch

    from dtape_cli.classifiers.loading import LoadedClassifier
    from dtape_cli.experiment.run import Run
    from dtape_cli.methods.registry import MethodChoice

PAPERS_SETTINGS = ("sudden", "gradual", "reset")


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
        self.defaults = applicable_defaults(
            self.workspace.defaults, self.only_defaults, self.model.model, self.data.data
        )
        self._given_model, self._given_sampling = self.model.model, self.sampling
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
        data = self.data.data or EMBEDDED
        if data != EMBEDDED:
            for folder in (self.workspace.runs, self.workspace.projections):
                require_outside(folder, [Path(data).expanduser()], "Give --workdir a folder outside your data.")
        return open_source(data, not self.data.no_labels, self.data.bit_depth)

    def require_outside_inputs(self, output: Path, *others: Path | None) -> None:
        model = self.model.model or ""
        code = split_spec(model)[0] if is_file_spec(model) else None
        inputs = [Path(self.source.name), code, self.data.classes, self.workspace.config, *others]
        require_outside(output, filter(None, inputs))

    def keeps_gallery(self, asked: bool) -> bool:
        return asked or self.source.is_public

    def shifts(self, setting: str = "sudden") -> list[Shift]:
        return select_shifts(self.source, setting, self.data.corruption or (), self.data.severity or ())

    def dataset(self, size: int, framing: Framing | None = None) -> Dataset:
        framing = framing or Framing.of(parse_preprocessing(self.model))
        return Dataset(self.source, size, self.data.limit, self.data.shuffle, framing)

    def _model_spec(self) -> str:
        from dtape_cli.classifiers.loading import STANDARD

        spec = self.model.model
        if spec and not self._given_model:
            self.workspace.require_trusted("model")
        # `dtape fetch` made its model the default for its benchmark, and not for the user's pictures.
        is_fetched = spec == STANDARD and not self._given_model and "data" not in self.defaults
        if (spec is None or is_fetched) and not self.source.corruptions:
            raise UserError(
                f"{self.source.name} is your own data, so it needs your classifier. Give --model FILE.py:FACTORY, "
                f"timm:NAME or torchvision:NAME; --model {EMBEDDED} is the CIFAR-10 one."
            )
        return spec or EMBEDDED

    @cached_property
    def classifier(self) -> "LoadedClassifier":
        from dtape_cli.cli.classifier import load_for

        return load_for(self.source, self.shifts(), self._model_spec(), self.model, self.workspace.models, self.device)

    @cached_property
    def classified_dataset(self) -> Dataset:
        return self.dataset(self.classifier.size, self.classifier.preprocessing.framing)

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
        """A sampler that the user named takes the place of all that a method declares. Settings alone change one."""
        options = [f"--{key}" for key, value in asdict(self._given_sampling).items() if value is not None]
        if options and not declared:
            raise UserError(f"This method uses no projections, so {options[0]} would do nothing. Leave it out.")
        if options and not self.sampling.sampler and [sampler.name for sampler in declared] != [Fast.name]:
            labels = " + ".join(sampler.label for sampler in declared)
            raise UserError(
                f"This method projects with {labels}, and {options[0]} alone would replace that. Add --sampler NAME "
                "to do so."
            )
        return [self.chosen_sampler] if declared and self.chosen_sampler else list(declared)

    def _is_the_papers_experiment(self, setting: str) -> bool:
        """The paper's method has no guard, so it is the default only for what it is made for."""
        return self.source.is_like_cifar and setting in PAPERS_SETTINGS

    def default_samplers(self, setting: str = "sudden") -> list[Sampler]:
        """Those of the default method, known without importing it."""
        return self.samplers((Fast(),) if self._is_the_papers_experiment(setting) else PLUS_VIEWS)

    def method(
        self, name: str | None, options: dict[str, Any] | None = None, setting: str = "sudden"
    ) -> "MethodChoice":
        from dtape_cli.methods.registry import choose_method

        if not name and "method" in self.defaults:
            self.workspace.require_trusted("method")
        with redirect_stdout(sys.stderr):
            return choose_method(name or self.defaults.get("method") or self._default_method(setting), options)

    def _default_method(self, setting: str) -> str:
        size = self.classifier.size
        is_default_model = self.projector.diffusion == DEFAULT_DIFFUSION  # whose size is known without downloading it
        if not self.chosen_sampler and (CIFAR_SIZE if is_default_model else self.projector.identity.size) != size:
            log.info(
                f"The classifier takes {size} pixels and the diffusion model another size, so the "
                "default method is plus-direct, without projection. --diffusion can name a model of that size."
            )
            return "plus-direct"
        return "dtape" if self._is_the_papers_experiment(setting) else "dtape-plus"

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
        if classifier:
            log.info(f"Preprocessing: {classifier.preprocessing}.")
        if classifier and self.classes.folders:
            log.info(str(self.classes))

    @cached_property
    def classes(self) -> Classes:
        outputs, file = self.classifier.model.classes, self.data.classes
        given = read_class_names(file, outputs) if file else None
        has_names = self.source.paths or self.source.class_folders  # without any, ImageNet's are not worth their import
        own = self.classifier.class_names(with_imagenet=bool(has_names))
        return resolve_classes(self.source, outputs, given, own, not self.data.no_labels)

    def run(
        self,
        method: "MethodChoice",
        samplers: Sequence[Sampler],
        setting: str,
        batch_size: int | None,
        order: str = "standard",
        rounds: int = 1,
        seed: int | None = None,
        gallery: bool = False,
    ) -> "Run":
        from dtape_cli.experiment.learner import uses_bf16
        from dtape_cli.experiment.run import Run

        dataset, classes = self.classified_dataset, self.classes
        self.require_matching_size(samplers, self.classifier.size)
        if order != "standard" and not self.source.corruptions:
            raise UserError("--order is that of a benchmark's corruptions. Plain data is shuffled by --seed.")
        if setting == "mixed" and self.data.shuffle is False:
            raise UserError("The mixed setting shuffles all images together. Leave out --no-shuffle.")
        size = batch_size or self.defaults.get("batch_size", default_batch_size(dataset.size))
        seed = self.seed if seed is None else seed
        return Run(
            workspace=self.workspace,
            dataset=dataset,
            labels=None if classes.labels is None else classes.labels[dataset.rows],
            class_names=classes.names,
            stream=Stream(self.shifts(setting), setting, order, rounds, size, dataset.shuffled, seed),
            classifier=self.classifier,
            method=method,
            samplers=samplers,
            projector=self.projector,
            bf16=uses_bf16(self.model.classifier_precision, method, self.classifier.model),
            keeps_gallery=self.keeps_gallery(gallery),
        )
