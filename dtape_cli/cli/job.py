"""From a command's options and the workspace's defaults to the objects that do the work."""

import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dtape_cli.allocator import keep_freed_memory
from dtape_cli.assets import EMBEDDED
from dtape_cli.cache.projections import Projections, projections_for
from dtape_cli.cli.options import Common, DataOptions, ModelOptions, ProjectionOptions, SamplerOptions
from dtape_cli.cli.output import ask, can_ask
from dtape_cli.cli.parsing import applicable_defaults, parse_preprocessing
from dtape_cli.cli.sharding import Worker
from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.class_names import ClassNames, read_class_names
from dtape_cli.datasets.class_subset import FROM_DATA, restricted
from dtape_cli.datasets.classes import Classes, resolve_classes
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.label_file import read_labels
from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.datasets.opening import open_source
from dtape_cli.datasets.pixels import Framing
from dtape_cli.diffusion.settings import PLUS_VIEWS, Fast, Sampler, make_sampler, plus_views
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
    labels: Path | None = None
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
        self._projections: dict[int, Projections] = {}
        if self.common.device not in (None, "auto", "cpu"):
            _ = self.device  # a wrong one is an error even where the cache has everything

    @cached_property
    def device(self) -> "torch.device":
        from dtape_cli.devices import choose_device

        return choose_device(self.common.device or "auto")

    @cached_property
    def source(self) -> Source:
        options = self.data
        data = options.data or EMBEDDED
        if data != EMBEDDED:
            for folder in (self.workspace.runs, self.workspace.projections, self.workspace.keys):
                require_outside(folder, [Path(data).expanduser()], "Give --workdir a folder outside your data.")
        wanted = (options.corruption or (), options.severity or ())
        if self.labels and options.no_labels:
            raise UserError("--labels and --no-labels contradict each other. Give one.")
        with_labels = not (options.no_labels or self.labels)
        source = open_source(data, with_labels, options.bit_depth, options.file_list, wanted)
        if self.labels and source.corruptions:
            raise UserError(f"{source.name} is a benchmark, and --labels is for your own data. Leave it out.")
        return source

    def require_outside_inputs(self, output: Path, *others: Path | None) -> None:
        model, subset = self.model.model or "", self.model.class_subset
        code = split_spec(model)[0] if is_file_spec(model) else None
        if model.startswith("hf:"):
            code = Path(model.removeprefix("hf:")).expanduser()
        lists = [
            self.labels,
            self.data.classes,
            self.data.file_list,
            Path(subset) if subset and subset != FROM_DATA else None,
        ]
        require_outside(output, filter(None, [Path(self.source.name), code, *lists, self.workspace.config, *others]))

    def keeps_gallery(self, asked: bool) -> bool:
        return asked or self.source.is_public

    def shifts(self, setting: str = "sudden") -> list[Shift]:
        return select_shifts(self.source, setting, self.data.corruption or (), self.data.severity or ())

    def complete_shifts(self, setting: str = "sudden") -> list[Shift]:
        shifts = self.shifts(setting)
        for shift in shifts:
            self.source.require(shift)
        return shifts

    def dataset(self, size: int, framing: Framing | None = None) -> Dataset:
        framing = framing or Framing.of(parse_preprocessing(self.model))
        if self.source.corruptions and not self.model.crop:  # its pictures were cropped before they were corrupted
            framing = replace(framing, crop=1.0)
        is_plain = not self.source.corruptions  # a benchmark's figures are for all of its pictures
        return Dataset(self.source, size, self.data.limit, self.data.shuffle, framing, self.workspace.keys, is_plain)

    def _model_spec(self) -> str:
        from dtape_cli.classifiers.loading import STANDARD

        spec = self.model.model
        if spec and not self._given_model:
            self.workspace.require_trusted("model")
        # `dtape fetch` made its model the default for its benchmark, and not for the user's pictures.
        is_fetched = spec == STANDARD and not self._given_model and "data" not in self.defaults
        if (spec is None or is_fetched) and not (self.source.corruptions and self.source.own_size() == CIFAR_SIZE):
            raise UserError(
                f"{self.source.name} is not like CIFAR-10-C, so it needs your classifier. Give --model "
                f"FILE.py:FACTORY, timm:NAME, torchvision:NAME or hf:NAME; --model {EMBEDDED} is the CIFAR-10 one."
            )
        return spec or EMBEDDED

    @cached_property
    def _loaded(self) -> "LoadedClassifier":
        from dtape_cli.cli.classifier import load_for

        return load_for(self.source, self._model_spec(), self.model, self.workspace.models, self.device)

    @cached_property
    def classified_dataset(self) -> Dataset:
        return self.dataset(self._loaded.size, self._loaded.preprocessing.framing)

    @cached_property
    def naming(self) -> tuple[int, ClassNames | None, ClassNames | None]:
        """The classifier's outputs before any restriction, the names that the user gave them, and their own."""
        outputs, file = self._loaded.model.classes, self.data.classes
        given = read_class_names(file, outputs) if file else None
        # A benchmark of arrays shows no names, so ImageNet's are not worth their import.
        source = self.source
        shows_names = not source.corruptions or source.has_files or source.class_folders or self.model.class_subset
        return outputs, given, self._loaded.class_names(with_imagenet=bool(shows_names))

    @cached_property
    def classes(self) -> Classes:
        outputs, given, own = self.naming
        source, subset = self.source, self.model.class_subset
        if self.labels:
            classes = read_labels(self.labels, source, outputs, given or own)
        else:
            classes = resolve_classes(source, outputs, given, own, not self.data.no_labels, is_part=bool(subset))
        return restricted(classes, subset, given or own, outputs) if subset else classes

    @cached_property
    def classifier(self) -> "LoadedClassifier":
        """Checked against the data, and restricted to its classes if that was asked for."""
        from dtape_cli.cli.classifier import check_normalisation

        shifts = self.shifts()
        check_normalisation(self._loaded, self.classified_dataset, next(filter(self.source.has, shifts), shifts[0]))
        if self.model.class_subset:
            self._loaded.model.restrict(self.classes.subset or ())
        return self._loaded

    def worker(self, shard: str) -> Worker:
        worker = Worker(shard)
        self.common.yes |= worker.rank.of > 1  # ranks share one terminal, so none may ask
        return worker

    def confirm_long_job(self) -> None:
        if can_ask() and not self.common.yes:
            ask("Go on?")
            self.common.yes = True

    def projections(self, size: int) -> Projections:
        """The size chooses the default diffusion model."""
        if size not in self._projections:
            options, device = self.projection, self.common.device or "auto"
            seed = options.projection_seed or 0
            projections = projections_for(size, options.diffusion, seed, options.precision, device, self.workspace)
            projections.projector.compile = options.compile
            self._projections[size] = projections
        return self._projections[size]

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

    def first_sampler(self, setting: str = "sudden") -> Sampler:
        """Of the default method."""
        return self.samplers((Fast(),) if self._is_the_papers_experiment(setting) else PLUS_VIEWS)[0]

    def declared_samplers(self, method: str | None, setting: str = "sudden") -> Callable[[int], Sequence[Sampler]]:
        """A method's, by the images' size. Those of the default are known without importing it."""
        if method or "method" in self.defaults:
            return self.method(method).kind.projections_at
        return (lambda _: (Fast(),)) if self._is_the_papers_experiment(setting) else plus_views

    def method(
        self, name: str | None, options: dict[str, Any] | None = None, setting: str = "sudden"
    ) -> "MethodChoice":
        from dtape_cli.methods.registry import choose_method

        if not name and "method" in self.defaults:
            self.workspace.require_trusted("method")
        with redirect_stdout(sys.stderr):
            return choose_method(name or self.defaults.get("method") or self._default_method(setting), options)

    def _default_method(self, setting: str) -> str:
        from dtape_cli.adapter.recipe import default_method

        size = self.classifier.size
        name = "dtape-plus" if self.chosen_sampler else default_method(size, self.projections(size))
        return "dtape" if name == "dtape-plus" and self._is_the_papers_experiment(setting) else name

    def projection_size(self, samplers: Sequence[Sampler]) -> int:
        """For commands that load no classifier."""
        if self.model.size:
            return self.model.size
        is_named = self.projection.diffusion and any(sampler.passes for sampler in samplers)
        if is_named and (size := self.projections(CIFAR_SIZE).size):
            return size
        own = self.source.own_size() if self.source.corruptions or is_named else None
        if is_named and not own:
            raise UserError(f"{self.projection.diffusion} projects any size. Give --model, or its --size.")
        return own or CIFAR_SIZE

    def projected_dataset(self, samplers: Sequence[Sampler]) -> Dataset:
        """Prepared as for the classifier, if one was named. Loading it takes time, so a default one is not."""
        return self.classified_dataset if self._given_model else self.dataset(self.projection_size(samplers))

    def announce(
        self, samplers: Sequence[Sampler], size: int, classifier: "LoadedClassifier | None" = None, **more: object
    ) -> None:
        sampler = " + ".join(sampler.label for sampler in samplers) or "none"
        if any(sampler.passes for sampler in samplers):
            sampler += f" on {self.projections(size).projector.diffusion}"
        parts = {"data": self.source.name, "classifier": classifier.name if classifier else "none", "sampler": sampler}
        log.info("; ".join(f"{key}: {value}" for key, value in (parts | more).items()))
        if not classifier:
            return
        log.info(f"Preprocessing: {replace(classifier.preprocessing, framing=self.classified_dataset.framing)}.")
        if self.classes.folders:
            log.info(str(self.classes))
        if self.classes.subset:
            log.info(f"Only {len(self.classes.subset):,} of the classifier's outputs count.")

    def batch_size(self, given: int | None) -> int:
        usual = default_batch_size(self.classifier.size, bool(self.source.corruptions))
        return given or int(self.defaults.get("batch_size", usual))

    def run(
        self,
        method: "MethodChoice",
        samplers: Sequence[Sampler],
        setting: str,
        batch_size: int | None,
        order: str = "standard",
        rounds: int = 1,
        seed: int | None = None,
        varies_order: bool = False,
        gallery: bool = False,
    ) -> "Run":
        from dtape_cli.adapter.recipe import Recipe
        from dtape_cli.experiment.run import Run

        classifier, dataset = self.classifier, self.classified_dataset
        projections = self.projections(dataset.size)
        projections.require_size(samplers, dataset.size)
        if order != "standard" and not self.source.corruptions:
            raise UserError("--order is that of a benchmark's corruptions. Plain data is shuffled by --seed.")
        if setting == "mixed" and self.data.shuffle is False:
            raise UserError("The mixed setting shuffles all images together. Leave out --no-shuffle.")
        batch_size = self.batch_size(batch_size)
        shuffled = dataset.shuffled or (varies_order and self.data.shuffle is None)
        seed = self.seed if seed is None else seed
        precision = self.model.classifier_precision
        return Run(
            workspace=self.workspace,
            dataset=dataset,
            classes=self.classes,
            stream=Stream(self.complete_shifts(setting), setting, order, rounds, batch_size, shuffled, seed),
            classifier=classifier,
            recipe=Recipe(classifier.model, method, samplers, projections, batch_size, seed, precision),
            keeps_gallery=self.keeps_gallery(gallery),
            confirm_long_job=self.confirm_long_job,
        )
