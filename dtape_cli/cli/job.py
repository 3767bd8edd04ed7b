"""What a command does with its inputs: the projections, the method and the runs."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dtape_cli.cache.projections import Projections, projections_for
from dtape_cli.cli.inputs import Inputs
from dtape_cli.cli.output import ask, can_ask
from dtape_cli.cli.sharding import Worker
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.diffusion.settings import PLUS_VIEWS, Fast, Sampler, make_sampler, plus_views
from dtape_cli.errors import UserError
from dtape_cli.experiment.streams import Stream, default_batch_size
from dtape_cli.progress import log

if TYPE_CHECKING:
    from dtape_cli.classifiers.loading import LoadedClassifier
    from dtape_cli.experiment.run import Run
    from dtape_cli.methods.registry import MethodChoice

PAPERS_SETTINGS = ("sudden", "gradual", "reset")


class Job(Inputs):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._projections: dict[int, Projections] = {}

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
