"""What names a projection, beside its image's key. No path, batch size or device is part of it."""

from typing import Any

from dtape_cli.diffusion.settings import Sampler
from dtape_cli.digests import digest_of

Recipe = dict[str, Any]


def make_recipe(sampler: Sampler, denoiser_digest: str | None, projection_seed: int) -> Recipe:
    return {"sampler": sampler.describe(), "denoiser": denoiser_digest, "projection_seed": projection_seed}


def recipe_name(recipe: Recipe) -> str:
    """The start of the file names of a recipe's shards."""
    return f"{recipe['sampler']['name']}-{digest_of(recipe)[:16]}"
