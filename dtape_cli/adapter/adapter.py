"""A method at work: seeded, guarded against tiny batches and failed steps, watched, and able to stop and go on."""

import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from msgspec import Meta, convert
from torch import Tensor, nn

from dtape_cli.adapter.health import ENOUGH_IMAGES, Health
from dtape_cli.adapter.images import Images, as_batch, as_clean
from dtape_cli.adapter.lazy_views import LazyViews
from dtape_cli.adapter.memory import require_room
from dtape_cli.adapter.recipe import Recipe, default_method, own_classifier
from dtape_cli.adapter.seeding import seeded_globally
from dtape_cli.adapter.state_file import STATE, Lineage, read_state, write_state
from dtape_cli.cache.projections import projections_for
from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.normalisation import require_normalisation
from dtape_cli.classifiers.statistics import blending_with_source, source_share
from dtape_cli.datasets.pixels import Framing
from dtape_cli.devices import choose_device, default_modes, to_pixels, to_tensor
from dtape_cli.diffusion.settings import Sampler, make_sampler
from dtape_cli.errors import UserError, explained
from dtape_cli.methods import draws
from dtape_cli.methods.base import Method
from dtape_cli.methods.registry import choose_method
from dtape_cli.methods.source import Frozen
from dtape_cli.methods.state import State, copied, get_state, set_state, unstorable

PROBED = 32  # images of each batch that the frozen model also sees
LEAST_IN_A_SHARD = 500

_building = threading.RLock()  # importing a user's file and inspecting a model touch the whole process


class Adapter:
    """Adapts a copy of `model` to the batches that it is called on. `options` are the method's."""

    @default_modes()
    def __init__(
        self,
        model: nn.Module,
        method: str | type[Method] | None = None,
        *,
        size: int | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        crop: float | None = None,
        interpolation: str | None = None,
        class_subset: Sequence[int] | None = None,
        clean: Images | None = None,
        clean_labels: Sequence[int] | Tensor | None = None,
        batch_size: int | None = None,
        sampler: str | Sampler | None = None,
        diffusion: str | Path | None = None,
        seed: int = 0,
        projection_seed: int = 0,
        precision: str = "auto",
        classifier_precision: str = "auto",
        device: str = "auto",
        workdir: str | Path | None = None,
        **options: Any,
    ) -> None:
        stated = {"size": size, "mean": mean, "std": std, "crop": crop, "interpolation": interpolation}
        given = {key: value for key, value in stated.items() if value is not None}
        with _building:
            classifier, has_size = own_classifier(model, given, choose_device(device))
            projections = projections_for(classifier.size, diffusion, projection_seed, precision, device, workdir)
            method = method or ("dtape-plus" if sampler else default_method(classifier.size, projections))
            choice = choose_method(method, options)
        if class_subset is not None:
            classifier.restrict([int(output) for output in class_subset])
        samplers = choice.kind.projections_at(classifier.size)
        if sampler and not samplers:
            raise UserError(f"The method {choice.name} uses no projections. Leave out `sampler`.")
        if sampler:
            samplers = [make_sampler(sampler) if isinstance(sampler, str) else sampler]
        projections.least_in_a_shard = LEAST_IN_A_SHARD
        weakref.finalize(self, projections.flush)
        recipe = Recipe(classifier, choice, samplers, projections, batch_size, seed, classifier_precision)
        if clean is not None or clean_labels is not None:
            if clean is None or not choice.takes("clean"):
                raise UserError("`clean` is for a method that uses source images, and `clean_labels` go with it.")
            framing = classifier.preprocessing.framing if has_size and classifier.preprocessing else None
            recipe.clean = as_clean(as_batch(clean, classifier.size, framing), clean_labels, classifier, batch_size)
        self._start(recipe)
        if not has_size:
            self._framing: Framing | None = None
        self._is_normalisation_known = isinstance(model, Classifier) or mean is not None or std is not None

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        """From parts that are already loaded and checked."""
        adapter = cls.__new__(cls)
        adapter._start(recipe)
        return adapter

    def _start(self, recipe: Recipe) -> None:
        self.recipe, self.device = recipe, recipe.source.mean.device
        preprocessing = recipe.classifier.preprocessing
        self._framing = preprocessing.framing if preprocessing else None
        self._is_normalisation_known = True
        self._lock = threading.RLock()
        self.probed = PROBED
        self._prepared: State | None = None
        self.reset()

    @default_modes()
    def reset(self) -> None:
        """Forget all that was learned."""
        with self._lock:
            self.steps, self._segments = 0, 0
            self._frozen: list[int] = []
            self.batch_size = self.recipe.batch_size
            self.health = Health(self.recipe.source.classes)
            if self._prepared:  # what a method gets from clean images is too costly to repeat
                set_state(self.method, copied(self._prepared))
                return
            with self._seeded():
                self.method: Method = self.recipe.build_method()
            if self.recipe.clean and not unstorable(self.method):
                self._prepared = copied(get_state(self.method))

    @property
    def parts(self) -> dict[str, int]:
        """For how many images of the last batch `dtape-plus` used each of its parts."""
        return dict(self.method.parts_in_use)

    @default_modes()
    def __call__(self, images: Images, learn: bool = True) -> Tensor:
        """Logits for float RGB in [0, 1], NCHW, or for PIL images. Without `learn`, the call leaves no trace."""
        recipe = self.recipe
        batch = as_batch(images, recipe.source.size, self._framing)
        x = batch.detach().to(self.device, torch.float32, copy=True)
        with self._lock:
            if not self._is_normalisation_known:
                require_normalisation(recipe.source, x)
                self._is_normalisation_known = True
            views = LazyViews(partial(self._projection, x, sampler) for sampler in recipe.samplers)
            return self.step(x, views, learn).to(batch.device)

    def _projection(self, x: Tensor, sampler: Sampler) -> Tensor:
        return to_tensor(self.recipe.projections.of(sampler, to_pixels(x)), self.device)

    def step(self, x: Tensor, views: Sequence[Tensor], learn: bool = True) -> Tensor:
        """Predict, then update, given the projections too. A step that fails changes nothing."""
        if not learn:
            self.require_storable("`learn=False`")
        self.method.is_learning, self.method.frozen_logits = learn, None
        require_room(self.method, self.recipe.source, len(x))
        if not self.method.may_skip_views:
            views = list(views)
        with self._transaction(commit=learn, without=self.method.left_alone(len(x))):
            self.steps += 1
            self.batch_size = self.batch_size or len(x)
            logits = self._checked(self._run_method(x, views), len(x))
            known = logits if type(self.method) is Frozen else self.method.frozen_logits
            self._frozen = [] if known is None else known[-len(x) :].argmax(1).tolist()
            if learn and self.method.adapts:
                probed = max(self.probed, ENOUGH_IMAGES - len(self.health.adapted))
                self.health.observe(logits[:probed].argmax(1).tolist(), self.frozen_predictions(x[:probed]))
        return logits

    @contextmanager
    def _transaction(self, commit: bool, without: Collection[str] = ()) -> Iterator[None]:
        before = copied(self.state(without))
        try:
            yield
        except BaseException:
            self.load_state(before, without)
            raise
        if not commit:
            self.load_state(before, without)

    def step_seed(self) -> int:
        """Each step's draws follow from the seed and the step, so they are all the random state there is."""
        return int(np.random.SeedSequence([self.recipe.seed, self.steps]).generate_state(1)[0])

    def _seeded(self) -> AbstractContextManager[None]:
        draws_by_itself = self.recipe.method.code_digest is not None or self.recipe.source.is_random
        return (seeded_globally if draws_by_itself else draws.seeded)(self.step_seed(), self.device)

    def _run_method(self, x: Tensor, views: Sequence[Tensor]) -> object:
        choice = self.recipe.method
        # A short batch leans on the source's statistics. A small batch size that was asked for is left as it is.
        share = source_share(len(x)) if len(x) < (self.batch_size or 0) else 0.0
        with self._seeded(), torch.enable_grad(), ExitStack() as stack:
            if share or len(x) == 1:
                stack.enter_context(blending_with_source(self.method, share, len(x)))
            if choice.code_digest is None:  # a fault in a method of the user's own keeps its traceback
                stack.enter_context(
                    explained(f"The method {choice.name} cannot run this classifier", "Choose another.")
                )
            return self.method(x, views)

    def _checked(self, logits: object, count: int) -> Tensor:
        name = self.recipe.method.name
        if not isinstance(logits, Tensor) or logits.shape != (count, self.recipe.source.classes):
            raise UserError(f"The method {name} must return logits of shape (images, classes). Mend it.")
        if not logits.softmax(1).isfinite().all():
            raise UserError(
                f"The method {name} diverged: its logits are not finite, so that step was undone. Lower `lr`, or "
                "check the classifier on these images."
            )
        return logits.detach()

    def frozen_predictions(self, x: Tensor) -> list[int]:
        """For the last step's images, or the first of them. None is computed twice."""
        if len(self._frozen) < len(x):
            rest = x[len(self._frozen) :]
            with self._seeded():
                self._frozen += self.recipe.classifier(rest).argmax(1).tolist()
        return self._frozen[: len(x)]

    def require_storable(self, purpose: str) -> None:
        if names := unstorable(self.method):
            raise UserError(
                f"{purpose} needs the method's state, and its attribute '{names[0]}' cannot be stored. Keep it as "
                "tensors, numbers, text, lists and dicts."
            )

    def state(self, without: Collection[str] = ()) -> State:
        """All that later steps depend on. It is not a copy."""
        own = {"steps": self.steps, "batch_size": self.batch_size, "health": asdict(self.health)}
        return own | get_state(self.method, without)

    def load_state(self, state: State, without: Collection[str] = ()) -> None:
        self.steps = convert(state["steps"], Annotated[int, Meta(ge=0)])
        self.health = convert(state["health"], Health)
        self.batch_size = self.recipe.batch_size or convert(state["batch_size"], int | None)
        set_state(self.method, state, without)

    def save(self, path: str | Path) -> None:
        """Write the state, atomically. It replaces an earlier state, and no other kind of file."""
        path = Path(path).expanduser()
        if path.exists() and path.stat().st_size and not STATE.version_of(path):
            raise UserError(f"{path} exists, and is no state file. Choose another name.")
        with self._lock:
            self.require_storable("Saving")
            write_state(path, self.recipe.identity, self.state(), Lineage(self._segments))

    @default_modes()
    def restore(self, path: Path) -> Lineage:
        with self._lock, explained(f"{path} is damaged", "Start a new state file."), self._transaction(commit=True):
            state, lineage = read_state(path, self.recipe.identity)
            self.load_state(state)
            self._segments = lineage.segments
        return lineage

    def load(self, path: str | Path) -> Self:
        """Go on from a state that the same classifier and method made, here or in the command."""
        self.restore(Path(path).expanduser())
        return self

    def flush(self) -> None:
        """Store the projections that wait for a shard. Dropping the adapter or ending the program does so too."""
        with self._lock:
            self.recipe.projections.flush()
