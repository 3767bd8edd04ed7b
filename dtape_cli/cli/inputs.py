"""From a command's options and the workspace's defaults to its data and its classifier."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from dtape_cli.assets import EMBEDDED
from dtape_cli.cli.options import Common, DataOptions, ModelOptions, ProjectionOptions, SamplerOptions
from dtape_cli.cli.parsing import applicable_defaults, parse_preprocessing
from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.class_names import ClassNames, read_class_names
from dtape_cli.datasets.class_subset import FROM_DATA, restricted
from dtape_cli.datasets.classes import Classes, resolve_classes
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.label_file import read_labels
from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.datasets.opening import open_source
from dtape_cli.datasets.pixels import Framing
from dtape_cli.errors import UserError
from dtape_cli.experiment.streams import select_shifts
from dtape_cli.files import require_outside
from dtape_cli.user_code import is_file_spec, split_spec
from dtape_cli.workspace import KEYS, Workspace

if TYPE_CHECKING:
    import torch

    from dtape_cli.classifiers.loading import LoadedClassifier


@dataclass
class Inputs:
    common: Common
    data: DataOptions = field(default_factory=DataOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    projection: ProjectionOptions = field(default_factory=ProjectionOptions)
    sampling: SamplerOptions = field(default_factory=SamplerOptions)
    labels: Path | None = None
    only_defaults: Collection[str] = tuple(KEYS)  # the keys of dtape.toml that apply

    def __post_init__(self) -> None:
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
