"""Whatever is done to a file, its reader gives a result or one message.

The examples are seeded. For many more: FUZZ_EXAMPLES=20000 pytest tests/test_fuzz.py
"""

import copy
import io
import json
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, projected, save_pictures
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from mirror import write_tar

from dtape_cli.adapter.state_file import STATE
from dtape_cli.api import Adapter
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.datasets import imagenet_c
from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.class_names import ClassNames, read_class_names
from dtape_cli.datasets.classes import resolve_classes
from dtape_cli.datasets.fetching import ARCHIVES, unpack
from dtape_cli.datasets.label_file import read_labels
from dtape_cli.datasets.opening import open_source
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.projector import Projector
from dtape_cli.diffusion.settings import Restore
from dtape_cli.errors import UserError
from dtape_cli.experiment.streams import select_shifts

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "100"))
FIXTURES = ROOT / "tests/fixtures"
MODEL = f"{FIXTURES}/v1/model.py:small"
STRIPES = np.arange(768).astype(np.uint8).reshape(1, 16, 16, 3)
ODD_TEXT = ["", "\0", '"', ",", ";", "\t", "\r", "\n", "[", "{", "-1", "1e999", "nan", "²", "9" * 5000, "../", "\ufeff"]
ODD_VALUES = [None, True, -1, 0, 1, 3, 10**9, 10**30, 0.5, float("nan"), "", "fog", "../x", [], [0], [[]], {}, {"a": 1}]

fuzzed = settings(
    derandomize=True, deadline=None, database=None, max_examples=EXAMPLES, suppress_health_check=list(HealthCheck)
)


@st.composite
def spoilt_bytes(draw, content):
    content = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        length = draw(st.sampled_from([0, 1, 1, 2, 8, len(content)]))
        new = draw(st.binary(max_size=2) | st.sampled_from(ODD_TEXT).map(str.encode))
        is_in_place = draw(st.booleans())  # binary formats fail at once if anything moves
        content[start : start + (len(new) if is_in_place else length)] = new
    return bytes(content)


@st.composite
def spoilt_document(draw, document):
    """One entry, at any depth, is dropped or replaced."""
    document = place = copy.deepcopy(document)
    while True:
        key = draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        if not (isinstance(place[key], dict | list) and place[key] and draw(st.integers(0, 3))):
            break
        place = place[key]
    if draw(st.integers(0, 5)):
        place[key] = draw(st.sampled_from(ODD_VALUES))
    else:
        del place[key]
    return document


def spoilt_json(content):
    return spoilt_bytes(content) | spoilt_document(json.loads(content)).map(lambda one: json.dumps(one).encode())


@pytest.fixture
def holding():
    """Gives the path of a file with some content. A message ends the block; but some files must be read."""
    outcomes = set()

    @contextmanager
    def hold(name, content, beside=None):
        with tempfile.TemporaryDirectory() as folder:
            if beside:
                shutil.copytree(beside, folder, dirs_exist_ok=True)
            Path(folder, name).write_bytes(content)
            try:
                yield Path(folder, name)
                outcomes.add("result")
            except UserError:
                outcomes.add("message")

    yield hold
    assert outcomes == {"result", "message"}


CLASS_FILES = {
    "lines.txt": b"n01440764 tench, Tinca tinca\nn01443537 goldfish\nn01484850 shark\n",
    "numbered.txt": b"0: cat\n1: dog\n2: bird\n",
    "python.txt": b"{0: 'cat', 1: 'dog',\n 2: 'bird'}",
    "table.csv": b"index,name\n0,cat\n1,dog\n2,bird\n",
    "records.json": b'[{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}, {"id": 2, "name": "bird"}]',
    "config.json": b'{"id2label": {"0": ["n01", "cat"], "1": "dog", "2": "bird"}}',
    "mapping.json": b'{"cat": 0, "dog": 1, "bird": 2}',
}


@fuzzed
@given(st.sampled_from(list(CLASS_FILES)), st.data())
def test_class_files(holding, name, data):
    spoil = spoilt_json if name.endswith(".json") else spoilt_bytes
    with holding(name, data.draw(spoil(CLASS_FILES[name]))) as path:
        names = read_class_names(path, 3)
        assert names.shown and names.shown.keys() <= {0, 1, 2} and names.outputs_called("dog") <= {0, 1, 2}


def test_a_class_table_of_empty_rows(tmp_path):
    (tmp_path / "classes.csv").write_text(",\n,\n")
    with pytest.raises(UserError, match="has 0 names"):
        read_class_names(tmp_path / "classes.csv", 3)


@pytest.fixture(scope="module")
def photos(tmp_path_factory, sample):
    return open_source(save_pictures(tmp_path_factory.mktemp("photos"), sample[0][:3], ["a.png", "b.png", "c.png"]))


@fuzzed
@given(
    spoilt_bytes(b'path,label\na.png,cat\n"b.png",1\nc.png,\n') | spoilt_bytes(b"index;label\n0;1,0\n2;0\n"),
    st.sampled_from([None, ClassNames.listed(["cat", "dog"])]),
)
def test_label_files(holding, photos, content, names):
    with holding("labels.csv", content) as path:
        labels = read_labels(path, photos, 2, names).labels
        assert len(labels) == 3 and 0 <= labels.max() < 2


MANIFEST = (FIXTURES / "v1/corrupted/manifest.json").read_bytes()


@fuzzed
@given(spoilt_json(MANIFEST))
@example(json.dumps(json.loads(MANIFEST) | {"class_folders": []}).encode())
def test_manifests(holding, content):
    with holding("manifest.json", content, FIXTURES / "v1/corrupted") as path:
        source = open_source(path.parent)
        resolve_classes(source, 10, None, None, True)
        for shift in select_shifts(source, "sudden", (), ()):
            assert source.read(shift, np.arange(1), 8).shape == (1, 8, 8, 3)


@fuzzed
@given(st.sampled_from(["denoiser.json", "denoiser.safetensors", "reference.safetensors"]), st.data())
def test_small_diffusion_models(holding, name, data):
    content = (FIXTURES / "v2/diffusion" / name).read_bytes()
    spoilt = data.draw(spoilt_json(content) if name.endswith(".json") else spoilt_bytes(content))
    with holding(name, spoilt, FIXTURES / "v2/diffusion") as path:
        assert projected(Projector(str(path.parent), device="cpu"), Restore(), STRIPES).shape == STRIPES.shape


def saved_model(header):
    tensors = safetensors.torch.load_file(FIXTURES / "v1/adapted.safetensors")
    return safetensors.torch.save(tensors, {"dtape": json.dumps(header)})


def training_checkpoint(is_zip):
    weights, file = safetensors.torch.load_file(FIXTURES / "v1/adapted.safetensors"), io.BytesIO()
    content = {"epoch": 3, "state_dict": {f"module.{key}": value for key, value in weights.items()}, "ema": weights}
    torch.save(content, file, _use_new_zipfile_serialization=is_zip)
    return file.getvalue()


HEADER = {"format_version": 1, "size": 32, "mean": [0.5] * 3, "std": [0.2] * 3, "crop": 0.9, "interpolation": "bicubic"}


@fuzzed
@given(
    spoilt_document(HEADER).map(saved_model)
    | st.sampled_from(ODD_VALUES).map(saved_model)
    | st.sampled_from([saved_model(HEADER), *map(training_checkpoint, (True, False))]).flatmap(spoilt_bytes)
)
def test_weights(holding, content):
    with holding("weights.pt", content) as path:
        loaded = load_classifier(MODEL, path)
        assert str(loaded.preprocessing) and loaded.model.classes > 1


@pytest.fixture(scope="module")
def tent():
    return Adapter(load_classifier(MODEL).model, "tent", device="cpu")


@fuzzed
@given(st.booleans(), st.data())
def test_states(holding, tent, has_sound_checksum, data):
    tent.reset()
    tent(to_tensor(STRIPES).repeat(2, 1, 2, 2))
    with holding("a.state", b"") as path:
        tent.save(path)
        if has_sound_checksum:
            STATE.write(path, data.draw(spoilt_document(STATE.read(path))))
        else:
            path.write_bytes(data.draw(spoilt_bytes(path.read_bytes())))
        assert tent.load(path)(to_tensor(STRIPES).repeat(2, 1, 2, 2)).isfinite().all()


def archive(name, member):
    with tempfile.TemporaryDirectory() as folder:
        write_tar(Path(folder, name), {member: b"content", "x" * 120: b"a long name", "link": Path("/")})
        return Path(folder, name).read_bytes().rstrip(b"\0") + bytes(8)


@fuzzed
@given(st.sampled_from(["a.tar", "a.tar.gz"]), st.booleans(), st.data())
def test_archives(holding, name, is_imagenet, data):
    member = "fog/5/n01440764/a.JPEG" if is_imagenet else "batches/test_batch"
    with holding(name, data.draw(spoilt_bytes(archive(name, member).ljust(600, b"\0"))) + bytes(1024)) as path:
        if is_imagenet:
            imagenet_c._unpack(path, [Shift("fog", 5)], path.parent / "out")
        else:
            unpack(path, ARCHIVES["cifar-10"], path.parent / "out")
        assert {entry.name for entry in path.parent.iterdir()} == {name, "out"}
