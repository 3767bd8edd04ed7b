"""Finding images among the shards of one recipe."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dtape_cli.cache.recipes import Recipe, recipe_name
from dtape_cli.cache.shards import DamagedShardError, Shard, read_images, readable_shards, set_aside, shard_paths
from dtape_cli.datasets.pixels import KEY_TYPE, Keys, Pixels, Rows
from dtape_cli.diffusion.settings import PRECISIONS


class Index:
    """The most precise copy of an image wins, and copies coarser than `precision` are not seen."""

    def __init__(self, folder: Path, recipe: Recipe, precision: str | None = None, verify: bool = False) -> None:
        self.folder, self.recipe, self._verify = folder, recipe, verify
        self._accepted = PRECISIONS[: PRECISIONS.index(precision) + 1] if precision else PRECISIONS
        self._seen: set[Path] = set()
        self._shards: list[Shard] = []
        self._sort()
        self.refresh()

    def refresh(self) -> None:
        """Take in the shards that this or another process has written since."""
        if new := [path for path in shard_paths(self.folder, recipe_name(self.recipe)) if path not in self._seen]:
            self._seen.update(new)
            shards = readable_shards(new, self._verify)
            self._shards += [s for s in shards if s.recipe == self.recipe and s.precision in self._accepted]
            self._sort()

    def _sort(self) -> None:
        # Sorted arrays take 24 bytes an image, where a dictionary would take 200.
        self._shards.sort(key=lambda shard: (PRECISIONS.index(shard.precision), shard.path))
        self._starts = np.cumsum([0, *(len(shard.keys) for shard in self._shards)])
        everything = np.concatenate([np.empty(0, KEY_TYPE), *(shard.keys for shard in self._shards)])
        self._keys, self._positions = np.unique(everything, return_index=True)

    def __len__(self) -> int:
        return len(self._keys)

    def holds(self, keys: Keys) -> NDArray[np.bool_]:
        return np.searchsorted(self._keys, keys, "right") > np.searchsorted(self._keys, keys, "left")

    def _locate(self, keys: Keys) -> tuple[Rows, Rows]:
        positions = self._positions[np.searchsorted(self._keys, keys)]
        numbers = np.searchsorted(self._starts, positions, "right") - 1
        return numbers, positions - self._starts[numbers]

    def precisions(self, keys: Keys) -> set[str]:
        return {self._shards[number].precision for number in np.unique(self._locate(keys[self.holds(keys)])[0])}

    def read_into(self, images: Pixels, keys: Keys) -> NDArray[np.bool_]:
        """Marks the images that it filled in. Those of a shard that proves damaged or gone are no longer here."""
        is_held = self.holds(keys)
        numbers, rows = self._locate(keys[is_held])
        places = np.flatnonzero(is_held)
        for number in np.unique(numbers):
            try:
                images[places[numbers == number]] = read_images(self._shards[number], rows[numbers == number])
            except (DamagedShardError, FileNotFoundError) as error:
                if isinstance(error, DamagedShardError):
                    set_aside(error)
                del self._shards[number]
                self._sort()
                return self.read_into(images, keys)  # another shard may hold copies
        return is_held
