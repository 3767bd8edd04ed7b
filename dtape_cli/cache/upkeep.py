"""Listing, checking and choosing what to delete, across the whole cache."""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dtape_cli.cache.recipes import recipe_name
from dtape_cli.cache.shards import (
    DAMAGED,
    DamagedShardError,
    Shard,
    read_images,
    read_shard,
    readable_shards,
    shard_paths,
)
from dtape_cli.diffusion.settings import PRECISIONS, Sampler, described_sampler
from dtape_cli.errors import require_choice
from dtape_cli.files import partial_files

ABANDONED_AFTER_SECONDS = 3600  # a younger temporary file may have a writer


@dataclass(frozen=True)
class Removal:
    path: Path
    reason: str
    size: int


def shards_by_recipe(folder: Path) -> dict[str, list[Shard]]:
    """Each list has the most precise shards first."""
    groups = defaultdict(list)
    for shard in sorted(readable_shards(shard_paths(folder)), key=lambda shard: PRECISIONS.index(shard.precision)):
        groups[recipe_name(shard.recipe)].append(shard)
    return dict(sorted(groups.items()))


def cached_samplers(folder: Path) -> list[Sampler]:
    one_of_each_recipe = {path.stem.rpartition("-")[0]: path for path in shard_paths(folder)}
    samplers = (described_sampler(shard.recipe["sampler"]) for shard in readable_shards([*one_of_each_recipe.values()]))
    return list(dict.fromkeys(filter(None, samplers)))


def summarise(name: str, shards: list[Shard]) -> dict[str, Any]:
    recipe = shards[0].recipe
    sampler = described_sampler(recipe["sampler"])
    return {
        "recipe": name,
        "sampler": sampler.label if sampler else "{name} (version {version})".format(**recipe["sampler"]),
        "diffusion": shards[0].diffusion,
        "projection_seed": recipe["projection_seed"],
        "precision": "+".join(dict.fromkeys(shard.precision for shard in shards)),
        "images": len(np.unique(np.concatenate([shard.keys for shard in shards]))),
        "shards": len(shards),
        "bytes": sum(len(shard.keys) * shard.size**2 * 3 for shard in shards),
    }


def _superseded(shards: list[Shard]) -> list[Path]:
    """Shards whose every image has an intact copy that is at least as precise."""
    held: set[bytes] = set()
    found = []
    for shard in readable_shards([shard.path for shard in shards], check_images=True):
        if held.issuperset(keys := shard.keys.tolist()):
            found.append(shard.path)
        held.update(keys)
    return found


def _take_back_sound_shards(folder: Path) -> None:
    """A shard that was set aside while it was being copied is sound by now, and gets its name back."""
    for path in shard_paths(folder, suffix=DAMAGED):
        with suppress(DamagedShardError):
            read_images(read_shard(path))
            path.rename(path.with_suffix(".h5"))


def plan_pruning(folder: Path, checkpoints: Path, selected: list[str], everything: bool) -> list[Removal]:
    """Leftovers always; and the recipes that `selected` names, or those of a sampler that it names."""
    _take_back_sound_shards(folder)
    reasons: dict[Path, str] = {}
    recipes = shards_by_recipe(folder)
    for name in selected:
        require_choice(
            "recipe or sampler", name, [*recipes, *{s[0].recipe["sampler"]["name"] for s in recipes.values()}]
        )
    for name, shards in recipes.items():
        if everything or name in selected or shards[0].recipe["sampler"]["name"] in selected:
            reasons |= dict.fromkeys((shard.path for shard in shards), "selected")
        else:
            reasons |= dict.fromkeys(_superseded(shards), "superseded")
    reasons |= dict.fromkeys(shard_paths(folder, suffix=DAMAGED), "damaged")
    for path in (*partial_files(folder), *partial_files(checkpoints)):
        if time.time() - path.stat().st_mtime > ABANDONED_AFTER_SECONDS:
            reasons[path] = "abandoned"
    return [Removal(path, reason, path.stat().st_size) for path, reason in reasons.items()]
