"""One adapter behind the command and the API, and its state: carried on, left alone, and never half changed."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import cheap, flip_bit, interrupt_after, read_csv, save_pictures
from PIL import Image

from dtape_cli.api import Adapter, UserError
from dtape_cli.cache.shards import read_shard
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.devices import to_tensor
from dtape_cli.experiment.carrying import CarriedState
from dtape_cli.method_names import METHODS
from dtape_cli.methods import Method
from dtape_cli.methods.registry import built_in
from dtape_cli.methods.state import copied

EAGER = {"cotta": {"augmentations": 2}, "dtape-plus": {"lopsided": 9.0}, "plus-direct": {"lopsided": 9.0}}


class Drawing(Method):
    """A user's method, with state that no one declared and draws from every global generator."""

    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("means", torch.zeros(0))

    def forward(self, x, views):
        self.means = torch.cat([self.means, x.mean()[None]])
        self.total = getattr(self, "total", 0) + random.random() + np.random.rand()
        return self.model(x) + self.total * self.means.sum() * torch.rand(10)


def make(model, method):
    if method is Drawing:
        return Adapter(model, Drawing, device="cpu")
    sampler = "blur" if built_in(method).projections else None
    return Adapter(model, method, sampler=sampler, device="cpu", **EAGER.get(method, {}))


def is_same(one, other):
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other


@pytest.fixture(scope="module")
def batches(sample):
    return to_tensor(corrupt(sample[0], "speckle_noise", 5)).split([70, 70, 20, 40])


@pytest.mark.parametrize("method", [*METHODS, Drawing])
def test_a_saved_state_goes_on_exactly_and_looking_changes_nothing(tiny_model, batches, tmp_path, method):
    whole, parted = make(tiny_model, method), make(tiny_model, method)
    for x in batches:
        expected = whole(x)
        parted(1 - x, learn=False)
        assert torch.equal(parted(x, learn=False), expected)
        assert torch.equal(parted(x), expected)
        parted.save(tmp_path / "state")
        parted = make(tiny_model, method).load(tmp_path / "state")
    assert is_same(parted.state(), whole.state())


@pytest.mark.parametrize("method", [*METHODS, Drawing])
def test_a_step_whose_logits_are_not_finite_changes_nothing(tiny_model, batches, method):
    def spoil_white_pictures(_, inputs, logits):
        return logits * torch.where(inputs[0].mean((1, 2, 3)) > 0.98, torch.nan, 1)[:, None]

    tiny_model.net.register_forward_hook(spoil_white_pictures)
    failed, spared = make(tiny_model, method), make(tiny_model, method)
    for x in batches[:3]:
        before = copied(failed.state())
        with pytest.raises(UserError):
            failed(torch.cat([x, torch.ones_like(x[:1])]))
        assert is_same(failed.state(), before)
        assert torch.equal(failed(x), spared(x))


@pytest.mark.parametrize("methods", [("dtape", "cotta"), ("roid", Drawing), (Drawing, Drawing)])
def test_adapters_in_threads_do_not_disturb_each_other(tiny_model, images, methods):
    def play(method, barrier):
        adapter = make(tiny_model, method)
        barrier.wait()
        return torch.cat([adapter(x) for x in images.split(10)])

    alone = [play(method, threading.Barrier(1)) for method in methods]
    random_state = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(play, methods, [threading.Barrier(2)] * 2))
    assert is_same(together, alone) and torch.equal(torch.get_rng_state(), random_state)


def test_small_batches_leave_one_shard(dtape, tiny_model, tiny_diffusion, images, monkeypatch):
    monkeypatch.setenv("DTAPE_SAVE_SECONDS", "0")
    adapter = Adapter(tiny_model, "dda", diffusion=tiny_diffusion, precision="fp32", workdir=dtape.workdir)
    for x in [*images[:12].split(2), images[:3]]:
        adapter(x)
    assert adapter.recipe.projections.projected == 12
    del adapter
    gc.collect()
    assert [len(read_shard(path).keys) for path in dtape.shards] == [12]


def results(path):
    return [(row["prediction"], row["confidence"]) for row in read_csv(path)]


@pytest.mark.parametrize("size", [32, 48])
def test_the_command_and_the_api_predict_alike_and_share_a_state(dtape, models, tiny_diffusion, sample, tmp_path, size):
    diffusion = tiny_diffusion if size == 32 else None
    if not diffusion:
        (dtape.workdir / "dtape.toml").unlink()
    pixels = corrupt(sample[0][:24], "speckle_noise", 5)[:, :, :27]
    names = [f"{number:02}.png" for number in range(24)]
    monday, tuesday = save_pictures(tmp_path / "mon", pixels[:12], names[:12]), tmp_path / "tue"
    save_pictures(tuesday, pixels[12:], names[12:])
    job = ("adapt", "--model", f"{models}:tiny", "--size", size, "--crop", 0.9, "--option", "lopsided=9", "--force")
    job += ("--no-shuffle", "--batch-size", 12, "--state", tmp_path / "state", "--predictions", tmp_path / "p.csv")
    net = load_classifier(f"{models}:tiny").model.net
    api, loaded = (Adapter(net, size=size, crop=0.9, diffusion=diffusion, lopsided=9) for _ in range(2))

    def as_results(logits):
        return [(str(int(row.argmax())), f"{row.max():.4f}") for row in logits.softmax(1)]

    for folder in (monday, tuesday):
        pictures = [Image.open(path) for path in sorted(folder.iterdir())]
        dtape(*job, "--data", folder)
        assert as_results(api(pictures)) == results(tmp_path / "p.csv") == as_results(loaded(pictures))
        assert "projection" in api.parts
        loaded.load(tmp_path / "state")
        api.save(tmp_path / "state")


def test_pictures_for_a_model_of_unknown_size_are_refused(tiny_model):
    with pytest.raises(UserError, match="`size`"):
        Adapter(tiny_model.net, "bn")(Image.new("RGB", (640, 480)))
    assert Adapter(tiny_model.net, "bn", size=32, class_subset=[7, 2])(Image.new("L", (640, 480))).shape == (1, 2)


@pytest.fixture
def job(models, tmp_path):
    return ("adapt", "--model", f"{models}:tiny", "--limit", 60, "--batch-size", 20, "--shuffle", "--force")


@pytest.mark.parametrize("method", ["tent", "dtape", "dtape-plus"])
def test_monday_and_tuesday_predict_as_one_run(dtape, job, tmp_path, method):
    job += (*cheap(method), "--lr", 0.05, "--predictions", tmp_path / "p.csv")
    job += ("--option", "lopsided=9") if method == "dtape-plus" else ()
    days = [("--corruption", name) for name in ("fog", "shot_noise", "snow")]
    dtape(*job, *days[0], *days[1], *days[2])
    whole, parts = results(tmp_path / "p.csv"), []
    for day in days:
        dtape(*job, *day, "--state", tmp_path / "state")
        parts += results(tmp_path / "p.csv")
    assert parts == whole
    dtape(*job, *days[2])
    assert results(tmp_path / "p.csv") != whole[120:]
    tables = dtape.json("report")["tables"]
    (snow,) = [table for table in tables if table["stream"]["shifts"] == [["snow", 5]]]
    assert ["continued" in row["method"] for row in snow["rows"]] == [False, True]


@pytest.mark.parametrize("moment", ["in a step", "before the state is written", "after it"])
def test_a_stopped_run_applies_its_images_once(dtape, job, tmp_path, monkeypatch, moment):
    job += ("--method", "tent", "--lr", 0.05, "--predictions", tmp_path / "p.csv")
    monday, tuesday, wednesday = (("--corruption", name) for name in ("fog", "shot_noise", "snow"))
    dtape(*job, *monday, *tuesday, *wednesday)
    whole, write = results(tmp_path / "p.csv"), CarriedState.write
    job += ("--state", tmp_path / "state")
    dtape(*job, *monday)

    def write_and_stop(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as stopping:
        if moment == "after it":
            stopping.setattr(CarriedState, "write", write_and_stop)
        else:
            interrupt_after(stopping, *((Adapter, "step", 2) if moment == "in a step" else (CarriedState, "write", 1)))
        assert dtape.invoke(*job, *tuesday).exit_code == 130
    for day, expected in ((tuesday, whole[60:120]), (tuesday, whole[60:120]), (wednesday, whole[120:])):
        dtape(*job, *day)
        assert results(tmp_path / "p.csv") == expected
    receipts = list((dtape.workdir / "checkpoints").iterdir())
    assert len(receipts) == (2 if moment == "after it" else 1)  # that stop came before Monday's was removed


def test_a_state_is_refused_for_anything_else_and_left_as_it_is(dtape, job, models, tmp_path):
    state = tmp_path / "state"
    common = ("adapt", "--corruption", "fog", "--limit", 8, "--state", state)
    tiny, tent = ("--model", f"{models}:tiny"), ("--method", "tent")
    dtape(*common, *tiny, *tent)
    content = state.read_bytes()
    for other, words in (
        (tent, "another classifier"),
        ((*tiny, "--method", "roid"), "another method (tent)"),
        ((*tiny, *tent, "--lr", 0.5), "another set of options"),
        ((*tiny, *tent, "--mean", 0.5), "normalisation"),
        ((*tiny, *tent, "--setting", "reset"), "--state"),
    ):
        assert words in dtape.error(*common, *other)
    assert state.read_bytes() == content
    flip_bit(state, -100)
    assert "damaged" in dtape.error(*common, *tiny, *tent)


def test_no_other_file_is_replaced_by_a_state(dtape, tiny_model, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "no state file" in dtape.error("adapt", "--limit", 2, "--method", "bn", "--state", tmp_path / "notes")
    with pytest.raises(UserError, match="no state file"):
        Adapter(tiny_model, "bn").save(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_of_two_runs_on_one_state_neither_is_lost(dtape, job, tmp_path, monkeypatch):
    state, write = tmp_path / "camera.state", CarriedState.write
    monkeypatch.setattr(CarriedState, "write", lambda *given: state.write_text("theirs") and write(*given))
    assert "left as it is" in dtape.error(*job, "--corruption", "fog", "--method", "bn", "--state", state)
    assert state.read_text() == "theirs" and len(list(tmp_path.glob("camera-*.state"))) == 1
