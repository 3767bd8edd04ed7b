"""Projections on demand: from the cache where it has them, and from the projector where it does not."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dtape_cli.cache.index import Index
from dtape_cli.cache.recipes import make_recipe
from dtape_cli.cache.shards import readable_shards, shard_paths
from dtape_cli.cache.store import Store
from dtape_cli.datasets.pixels import Keys, Pixels, Rows, image_keys
from dtape_cli.diffusion.models import find_model, model_name
from dtape_cli.diffusion.projector import Projector
from dtape_cli.diffusion.settings import Sampler, parse_precision
from dtape_cli.errors import UserError
from dtape_cli.files import require_writable
from dtape_cli.workspace import Workspace


class Identity(NamedTuple):
    digest: str
    size: int | None  # None: any
    is_from_shards: bool = False


@dataclass
class Projections:
    """Leaving a `with` block for any reason stores what is in hand."""

    projector: Projector
    folder: Path | None = None  # of the cache
    verify: bool = False
    may_project: bool = True
    stores_all: bool = False  # and not only those that are costly
    least_in_a_shard: int = 1

    def __post_init__(self) -> None:
        self.projected, self.seconds = 0, 0.0
        self.on_projected: Callable[[], None] = lambda: None  # so that a slow job can show that it is alive
        self._stores: dict[tuple[Sampler, str | None], Store] = {}

    def __enter__(self) -> "Projections":
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def flush(self) -> None:
        with ExitStack() as stack:  # one that fails does not stop the others
            for store in self._stores.values():
                stack.callback(store.flush)

    @cached_property
    def identity(self) -> Identity:
        """From the weights if they are on this machine, else from shards made with a diffusers model of that name."""
        name = self.projector.diffusion
        if self.folder and find_model(name) is None:
            shards = readable_shards(shard_paths(self.folder))
            known = {Identity(s.recipe["denoiser"], s.size, True) for s in shards if s.diffusion == name}
            if len(known) == 1:
                return known.pop()
        return Identity(self.projector.model.digest, self.projector.model.size)

    def trust_weights_alone(self) -> None:
        """The name may by now stand for other weights than those of old shards."""
        self.identity = Identity(self.projector.model.digest, self.projector.model.size)

    @property
    def size(self) -> int | None:
        """The one that the diffusion model takes; None for any."""
        return self.identity.size if self.folder else self.projector.model.size

    def require_size(self, samplers: Sequence[Sampler], size: int) -> None:
        if any(sampler.passes for sampler in samplers) and self.size not in (None, size):
            raise UserError(
                f"The images have {size} pixels a side, and {self.projector.diffusion} projects {self.size} pixels. "
                "Give `diffusion` a model of that size, or `diffusion=photo`, which takes any."
            )

    def store(self, sampler: Sampler) -> Store:
        assert self.folder is not None
        digest = self.identity.digest if sampler.passes else None
        if (sampler, digest) not in self._stores:
            projector = self.projector
            recipe = make_recipe(sampler, digest, projector.seed if sampler.passes else 0)
            index = Index(self.folder, recipe, projector.precision, self.verify)
            # A small model's shards cannot stand in for it, as they lack its reference, so its name never matches.
            name = f"{projector.diffusion} (small)" if projector.small_model else projector.diffusion
            self._stores[sampler, digest] = Store(index, name if sampler.passes else "", self.least_in_a_shard)
        return self._stores[sampler, digest]

    def is_stored(self, sampler: Sampler) -> bool:
        return self.folder is not None and (self.stores_all or self.projector.is_costly(sampler))

    def require_permission(self, sampler: Sampler, count: int) -> None:
        if not self.may_project:
            raise UserError(
                f"The cache lacks {count:,} projections by {sampler.label}. Run `dtape project` with the same data, "
                "setting and method, or leave out `no_project`."
            )
        if self.folder and self.is_stored(sampler):
            require_writable(self.folder)

    def compute(self, sampler: Sampler, pixels: Pixels, keys: Keys) -> Iterator[Pixels]:
        """Project these, a batch at a time, whatever the cache holds."""
        self.require_permission(sampler, len(keys))
        self.require_size([sampler], pixels.shape[1])
        if self.folder and sampler.passes and self.identity.is_from_shards:
            self.trust_weights_alone()
        precision = self.projector.backend(sampler).precision_for(sampler)
        started = time.perf_counter()
        for images in self.projector.project(sampler, pixels, keys):
            if self.is_stored(sampler):
                self.store(sampler).add(keys[: len(images)], images, precision)
            keys = keys[len(images) :]
            self.projected += len(images)
            self.seconds += time.perf_counter() - started
            self.on_projected()
            yield images
            started = time.perf_counter()

    def of(self, sampler: Sampler, pixels: Pixels, keys: Keys | None = None) -> Pixels:
        keys = image_keys(pixels) if keys is None else keys
        images = np.empty_like(pixels)
        is_found = np.zeros(len(keys), bool)
        if self.folder:
            store = self.store(sampler)
            if self.is_stored(sampler) and not store.holds(keys).all():
                store.index.refresh()
            is_found = store.read_into(images, keys)
        if not is_found.all():
            distinct, copies = first_of_each(keys[~is_found])
            rows = np.flatnonzero(~is_found)[distinct]
            images[~is_found] = np.concatenate(list(self.compute(sampler, pixels[rows], keys[rows])))[copies]
        return images


def first_of_each(keys: Keys) -> tuple[Rows, Rows]:
    """Where each key first occurs, in order; and for every key, which of those it is."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    distinct = np.sort(first)
    return distinct, np.searchsorted(distinct, first[inverse])


def projections_for(
    size: int,
    diffusion: str | Path | None,
    seed: int,
    precision: str | None,
    device: str,
    workspace: Workspace | str | Path | None,
) -> Projections:
    """Without a workspace, nothing is read from or written to any cache."""
    projector = Projector(model_name(diffusion, size), seed, parse_precision(precision), device)
    if not workspace:
        return Projections(projector)
    if not isinstance(workspace, Workspace):
        workspace = Workspace.at(Path(workspace))
    projector.engines = workspace.engines
    return Projections(projector, workspace.projections)
