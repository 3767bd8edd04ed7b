"""Model specs and checkpoints."""

import argparse
import zipfile
from collections import defaultdict, deque
from datetime import datetime
from http import HTTPStatus

import numpy as np
import pytest
import torch
from helpers import read_csv
from safetensors.torch import save_file
from torch import nn

from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.classifiers.wide_resnet import WideResNet
from dtape_cli.classifiers.zoos import import_robustbench
from dtape_cli.errors import UserError


def rewrite_pickle(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (name,) = [name for name in members if name.endswith("data.pkl")]
    assert old in members[name]
    members[name] = members[name].replace(old, new)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def from_a_gpu(weights, path):
    torch.save(weights, path)
    rewrite_pickle(path, b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:3")


def from_a_training_script(weights, path):
    optimiser = torch.optim.Adam([torch.zeros(1, requires_grad=True)]).state_dict()
    extras = {
        "best": np.float64(0.9),
        "epoch": np.int64(3),
        "losses": np.ones(2),
        "args": argparse.Namespace(lr=0.1, out=path),
    }
    torch.save({"state_dict": {f"module.{k}": v for k, v in weights.items()}, "optimizer": optimiser, **extras}, path)


def from_numpy_1(weights, path):
    from_a_training_script(weights, path)
    rewrite_pickle(path, b"numpy._core", b"numpy.core")


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def with_odd_objects(weights, path):
    history = defaultdict(list, loss=[1.0])
    odd = {"torch": torch.__version__, "at": datetime.now(), "seen": {1, 2}, "last": deque([1]), HTTPStatus.OK: 1}
    torch.save({"model": weights, "history": history, "device": torch.device("cpu"), **odd}, path)


def as_a_whole_module(weights, path):
    layers = [nn.Conv2d(3, 8, 3, 4), nn.BatchNorm2d(8), *[nn.Identity()] * 4, nn.Linear(32, 10)]
    net = nn.Sequential(*layers)
    net.load_state_dict(weights)
    torch.save({"model": net}, path)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        save_file,
        from_a_gpu,
        from_a_training_script,
        from_numpy_1,
        with_odd_objects,
        as_a_whole_module,
        lambda weights, path: torch.save(
            {"state_dict": prefixed("model.", weights) | {"loss.weight": torch.ones(3)}}, path
        ),
        lambda weights, path: torch.save(prefixed("backbone.net.", weights) | {"n_averaged": torch.ones(())}, path),
        lambda weights, path: torch.save(weights | {"total_ops": torch.zeros(1), "0.total_ops": torch.zeros(1)}, path),
        lambda weights, path: torch.save({"run": {"best": [weights, 0.9]}}, path),
        lambda weights, path: torch.save({k: v for k, v in weights.items() if "num_batches" not in k}, path),
        lambda weights, path: torch.save({"net": weights, "acc": 9}, path, _use_new_zipfile_serialization=False),
        lambda weights, path: torch.save({f"_orig_mod.module.{k}": v for k, v in weights.items()}, path),
    ],
)
def test_checkpoints_as_people_save_them(models, tiny_model, images, tmp_path, save):
    weights = {key: (value * 2).contiguous() for key, value in tiny_model.net.state_dict().items()}
    tiny_model.net.load_state_dict(weights)
    save(weights, tmp_path / "weights.pth")
    loaded = load_classifier(f"{models}:parallel", tmp_path / "weights.pth")
    torch.testing.assert_close(loaded.model(images[:3]), tiny_model(images[:3]))
    assert loaded.digest != load_classifier(f"{models}:parallel").digest


def test_checkpoints_run_no_code_and_wrong_ones_are_refused(dtape, models, tiny_model, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    path = tmp_path / "weights.pt"
    job = ("adapt", "--method", "source", "--model", f"{models}:three", "--weights", path)
    torch.save({"state_dict": tiny_model.net.state_dict(), "extra": Touch()}, path)
    dtape(*job[:4], f"{models}:tiny", *job[5:], "--limit", 2)
    assert not (tmp_path / "touched").exists()
    torch.save(tiny_model.net.state_dict(), path)
    assert "size mismatch" in dtape.error(*job)
    path.write_bytes(path.read_bytes()[:999])
    assert "Cannot read the weights" in dtape.error(*job)
    path.write_text("<!DOCTYPE html><title>Quota exceeded</title>")
    assert "HTML page" in dtape.error(*job)


@pytest.mark.parametrize("name", ["state_dict_ema", "model_ema", "ema", "swa_state_dict"])
@pytest.mark.parametrize("with_buffers", [True, False])
def test_averaged_weights_are_preferred_and_named(models, tiny_model, tmp_path, name, with_buffers):
    raw = tiny_model.net.state_dict()
    averaged = {
        key: value + 1 for key, value in (raw if with_buffers else dict(tiny_model.net.named_parameters())).items()
    }
    torch.save({"state_dict": raw, name: prefixed("module.", averaged)}, tmp_path / "best.pt")
    loaded = load_classifier(f"{models}:tiny", tmp_path / "best.pt")
    assert torch.equal(loaded.model.net[6].bias, raw["6.bias"] + 1) and name in loaded.name


def test_a_deeper_models_weights_and_two_rival_sets_are_refused(models, tiny_model, tmp_path):
    weights, path = tiny_model.net.state_dict(), tmp_path / "weights.pt"
    torch.save(weights | {"8.weight": torch.ones(10, 10)}, path)
    with pytest.raises(UserError, match=r"the model has no 8\.weight"):
        load_classifier(f"{models}:tiny", path)
    torch.save({"student": weights, "teacher": {key: 2 * value for key, value in weights.items()}}, path)
    with pytest.raises(UserError, match="student, teacher"):
        load_classifier(f"{models}:tiny", path)


@pytest.mark.parametrize(
    ("spec", "how"),
    [
        ("timm:vit_tiny_patch16_224", {"img_size": 32}),
        ("timm:resnet10t", {"in_chans": 1}),
        ("timm:convnextv2_atto.fcmae", {}),  # published without a head
        ("torchvision:mnasnet0_5", {}),
        ("torchvision:squeezenet1_1", {}),
        ("torchvision:googlenet", {"transform_input": True, "init_weights": False}),
    ],
)
def test_fine_tuned_zoo_checkpoints_give_their_owners_logits(tmp_path, images, spec, how):
    import timm
    import torchvision

    zoo, name = spec.split(":")
    net = (timm.create_model if zoo == "timm" else torchvision.models.get_model)(name, num_classes=5, **how).eval()
    torch.save(net.state_dict(), tmp_path / "tuned.pt")
    model = load_classifier(spec, tmp_path / "tuned.pt", {"size": 32, "mean": [0.4], "std": [0.2]}).model
    x = images[:2, :1].expand(-1, 3, -1, -1)
    torch.testing.assert_close(model(x), net((x[:, : how.get("in_chans", 3)] - 0.4) / 0.2), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("zoo", "name"), [("timm", "mobilenetv3_small_050"), ("torchvision", "shufflenet_v2_x0_5")])
def test_zoo_models_bring_their_preprocessing_and_take_any_head(tmp_path, zoo, name):
    import timm
    import torchvision

    net = (timm.create_model if zoo == "timm" else torchvision.models.get_model)(name, num_classes=7).eval()
    torch.save(net.state_dict(), tmp_path / "tuned.pt")
    loaded, x = load_classifier(f"{zoo}:{name}", tmp_path / "tuned.pt"), torch.rand(2, 3, 224, 224)
    normalise = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert (loaded.size, loaded.model.classes) == (224, 7)
    torch.testing.assert_close(loaded.model(x), net(normalise(x)))
    plain = load_classifier(f"{zoo}:{name}", tmp_path / "tuned.pt", {"mean": [0], "std": [1]})
    torch.testing.assert_close(plain.model(x), net(x))
    with pytest.raises(UserError, match=f"Did you mean '{name}'"):
        load_classifier(f"{zoo}:{name}0")


def test_a_pretrained_timm_model_adapts_on_photos_of_its_own_size(dtape, sample, tmp_path):
    np.save(tmp_path / "few.npy", sample[0][1:2])
    job = ("--data", tmp_path / "few.npy", "--model", "timm:resnet18.a1_in1k", "--predictions", tmp_path / "p.csv")
    assert dtape.json("adapt", *job)["method"] == "plus-direct"
    (table,) = dtape.json("report")["tables"]
    assert (table["classifier"]["size"], table["classifier"]["classes"], table["stream"]["batch_size"]) == (
        224,
        1000,
        32,
    )
    assert len(read_csv(tmp_path / "p.csv")) == 1


def test_a_saved_model_remembers_its_preprocessing(dtape, models, tmp_path):
    job = ("adapt", "--corruption", "fog", "--limit", 4, "--method", "tent", "--model", f"{models}:tiny")
    dtape(*job, "--mean", "0.4", "--std", "0.2, 0.3, 0.4", "--size", 24, "--save-model", tmp_path / "m.safetensors")
    loaded = load_classifier(f"{models}:tiny", tmp_path / "m.safetensors")
    assert loaded.preprocessing.describe() == {"size": 24, "mean": [0.4], "std": [0.2, 0.3, 0.4]}


def test_features_are_the_input_of_the_last_linear_layer(embedded, images):
    features, logits = embedded.features_and_logits(images[:3])
    torch.testing.assert_close(embedded.net.head(features), logits)


@pytest.fixture
def zoo():
    robustbench = import_robustbench()
    cifar10 = next(
        models for dataset, models in robustbench.model_zoo.model_dicts.items() if dataset.value == "cifar10"
    )
    return next(models for threat, models in cifar10.items() if threat.value == "corruptions")


@pytest.mark.robustbench
@pytest.mark.parametrize("name", ["Standard", "Hendrycks2020AugMix_WRN"])
def test_robustbench_models_give_that_packages_logits(zoo, images, tmp_path, name):
    theirs, path = zoo[name]["model"](), tmp_path / f"cifar10/corruptions/{name}.pt"
    theirs(images[:4])  # moves the stored statistics off their initial values
    path.parent.mkdir(parents=True)
    torch.save({"state_dict": {k: v for k, v in theirs.state_dict().items() if k not in ("mu", "sigma")}}, path)
    for weights in (None, path):
        ours = load_classifier(f"robustbench:{name}", weights, models=tmp_path).model
        torch.testing.assert_close(ours(images[:2]), theirs.eval()(images[:2]), atol=1e-5, rtol=1e-4)
    assert isinstance(ours.net, WideResNet) == (name == "Standard")
