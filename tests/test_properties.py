"""Seeded property tests of cache keys, streams and readers."""

import io
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from helpers import all_pixels
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from dtape_cli.cache.index import Index
from dtape_cli.cache.planning import Part
from dtape_cli.cache.recipes import make_recipe, recipe_name
from dtape_cli.cache.shards import write_shard
from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.names import CORRUPTIONS
from dtape_cli.datasets.opening import open_source
from dtape_cli.datasets.pixels import image_keys
from dtape_cli.diffusion.settings import Fast, Paper, Restore, described_sampler
from dtape_cli.errors import UserError
from dtape_cli.experiment.streams import ORDERS, SETTINGS, Stream

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
pixels = arrays(np.uint8, st.tuples(st.integers(1, 6), st.just(5), st.just(5), st.just(3)))
shares = st.sampled_from([0, 0.5, 1, 1.0])
samplers = st.builds(Fast, alpha=shares) | st.builds(Restore, alpha=shares) | st.builds(Paper, alpha=shares)
recipes = st.tuples(samplers, st.sampled_from("ab"), st.integers(0, 1))
keys = st.binary(min_size=16, max_size=16) | st.binary(max_size=2).map(lambda start: start.ljust(16, b"\0"))


@seeded
@given(pixels, st.data())
def test_a_key_follows_every_pixel_and_not_the_memory_layout(images, data):
    np.testing.assert_array_equal(image_keys(np.asfortranarray(images)[::-1])[::-1], image_keys(images))
    changed, position = images.copy(), data.draw(st.integers(0, images.size - 1))
    changed.flat[position] ^= 1
    assert np.flatnonzero(image_keys(changed) != image_keys(images)).tolist() == [position // 75]


@seeded
@given(recipes, recipes)
def test_recipes_share_a_name_only_when_they_are_equal(one, other):
    assert (recipe_name(make_recipe(*one)) == recipe_name(make_recipe(*other))) == (one == other)
    assert described_sampler(one[0].describe()) == one[0]


@seeded
@given(st.lists(keys, min_size=2, max_size=12, unique=True), st.integers(1, 4))
def test_the_index_finds_exactly_what_was_stored(names, shards):
    every = np.array(names, "S16")
    images = np.arange(len(every), dtype=np.uint8)[:, None, None, None] * np.ones((1, 4, 4, 3), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        recipe = make_recipe(Fast(), "a", 0)
        for rows in np.array_split(np.arange(1, len(every)), min(shards, len(every) - 1)):
            write_shard(Path(folder), recipe, "fp32", "model", every[rows], images[rows])
        index = Index(Path(folder), recipe)
        assert index.holds(every).tolist() == [False] + [True] * (len(every) - 1)
        found = np.zeros_like(images)
        assert index.read_into(found, every[::-1]).tolist() == [True] * (len(every) - 1) + [False]
        np.testing.assert_array_equal(found, images[::-1])


@seeded
@given(pixels, st.integers(1, 4), st.integers(1, 4))
def test_each_image_has_one_worker(images, jobs, ranks):
    names = image_keys(images)
    for job in (Part(number, jobs) for number in range(jobs)):
        np.testing.assert_array_equal(
            sum(job.split(Part(rank, ranks)).owns(names) for rank in range(ranks)), job.owns(names)
        )
    assert (sum(Part(number, jobs).owns(names) for number in range(jobs)) == 1).all()


@seeded
@given(
    st.builds(
        Stream,
        st.lists(st.sampled_from(CORRUPTIONS), min_size=1, max_size=4, unique=True).map(
            lambda names: [Shift(name, severity) for name in names for severity in (1, 5)]
        ),
        st.sampled_from(SETTINGS),
        st.sampled_from(ORDERS),
        st.integers(1, 3),
        st.integers(1, 90),
        st.booleans(),
        st.integers(0, 9),
    ),
    st.integers(1, 100),
)
def test_a_stream_shows_every_image_once_a_round(stream, count):
    shown = []
    for block in stream.blocks:
        batches = stream.batches(block, count, np.arange(count) % 3)
        assert all(len(batch) == stream.batch_size for batch in batches[:-1])
        assert len(batches[-1]) < stream.batch_size + 32
        shown += [(stream.segments[block.segments[p // count]], p % count) for p in np.concatenate(batches).tolist()]
    rounds = range(1, stream.rounds + 1)
    assert sorted(shown) == sorted(((shift, r), row) for shift in stream.shifts for r in rounds for row in range(count))


@settings(seeded, max_examples=300)
@given(st.sampled_from(["a.npy", "a.npz", "a.png", "a.jpg"]), st.integers(0, 400), st.integers(1, 255), st.booleans())
def test_a_spoilt_file_gives_images_or_a_message(name, position, flipped, truncated):
    images, saved = np.arange(150, dtype=np.uint8).reshape(2, 5, 5, 3), io.BytesIO()
    if name == "a.npy":
        np.save(saved, images)
    elif name == "a.npz":
        np.savez_compressed(saved, images=images, labels=[0, 1])
    else:
        Image.fromarray(images[0]).save(saved, "PNG" if name == "a.png" else "JPEG")
    content = bytearray(saved.getvalue())
    content[position % len(content)] ^= flipped
    with tempfile.TemporaryDirectory() as folder, suppress(UserError):
        Path(folder, name).write_bytes(content[:position] if truncated else content)
        found = all_pixels(Dataset(open_source(Path(folder, name if ".np" in name else "")), 8))
        assert found.dtype == np.uint8 and found.shape[1:] == (8, 8, 3)
