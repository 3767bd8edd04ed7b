"""Any ordinary classifier runs as its owner runs it, or gets one true message."""

import numpy as np
import pytest
import torch
from helpers import ROOT, SHARED, all_pixels, read_csv
from PIL import Image
from unusual_models import OTHER_FUNCTIONS, SAME_FUNCTION

from dtape_cli import assets
from dtape_cli.adapter.recipe import Recipe
from dtape_cli.api import Adapter, UserError
from dtape_cli.cache.projections import projections_for
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.classifiers.statistics import normalisation_parameters
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.opening import open_source
from dtape_cli.method_names import METHODS
from dtape_cli.methods.registry import choose_method

UNUSUAL = ROOT / "tests/unusual_models.py"
EAGER = {
    "eata": {"margin": 1, "similarity": 1},
    "sar": {"margin": 1, "lr": 0.1},
    "deyo": {"margin": 1, "plpd": 0},
    "rotta": {"memory": 32, "momentum": 0.5},
    "dtape-plus": {"lopsided": 100.0, "lr": 1.0},
    "plus-direct": {"lopsided": 100.0},
    "cotta": {"augmentations": 2},
}
FACTORIES = """
import timm, torch, torchvision
from torch import nn

def configured():
    return timm.create_model("resnet18.a1_in1k", pretrained=True)

def wrapped():
    return nn.Sequential(configured())

def normalising():
    return nn.Sequential(torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), configured())

def bare():
    net = torchvision.models.resnet18()
    net.load_state_dict(configured().state_dict())
    return net

def headless():
    return timm.create_model("vit_tiny_patch16_224", img_size=32, num_classes=0)
"""


def play(name, method, images):
    """Logits for a whole batch, a short one and a single image."""
    model = load_classifier(f"{UNUSUAL}:{name}").model
    projections = projections_for(32, None, 0, None, "cpu", None)
    adapter = Adapter.of(Recipe(model, choose_method(method, EAGER.get(method)), (), projections, 100, 0, "fp32"))
    batches = (images[:100].clone(), images[100:105].clone(), images[105:106].clone())
    logits = torch.cat([adapter.step(x, [x.flip(2)] * len(adapter.method.projections)) for x in batches])
    assert torch.equal(torch.cat(batches), images[:106])
    return logits


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("method", METHODS)
def test_however_a_model_is_written_it_adapts_alike(images, method):
    expected = play("Plain", method, images)
    for name in SAME_FUNCTION:
        torch.testing.assert_close(play(name, method, images), expected, atol=2e-3, rtol=0, msg=name)


@pytest.mark.parametrize("method", METHODS)
def test_unusual_layers_adapt(images, method):
    for name in OTHER_FUNCTIONS:
        is_adapted = not torch.allclose(play(name, method, images), play(name, "source", images))
        assert is_adapted == (method != "source" and (name, method) != ("convolutional_head", "bn")), name


@pytest.mark.parametrize(
    ("name", "method", "words"),
    [
        ("Listed", "bn", "nn.ModuleList"),
        ("Locked", "bn", "cannot be copied"),
        ("WithoutGradients", "tent", "tent cannot run this classifier"),
        ("Pair", "source", "returns a tuple"),
        ("sigmoid", "source", "final sigmoid"),
        ("headless", "source", "no classification head"),
        ("broken", "source", "broken failed (TypeError"),
        ("ChannelsLastNorm", "source", "cannot be called without arguments"),
    ],
)
def test_what_cannot_run_gets_one_true_message(dtape, name, method, words):
    assert words in dtape.error("adapt", "--limit", 4, "--model", f"{UNUSUAL}:{name}", "--method", method)


@pytest.mark.parametrize(
    ("name", "method"), [("Listed", "source"), ("Locked", "source"), ("WithoutGradients", "plus-direct")]
)
def test_those_still_run_under_methods_that_can_take_them(images, name, method):
    assert play(name, method, images).shape == (106, 10)


def test_a_grey_model_gets_the_luma(images):
    model, x = load_classifier(f"{UNUSUAL}:grey").model, images[:3, :1]
    torch.testing.assert_close(model(x.expand(-1, 3, -1, -1)), model.net(x))


def test_the_head_has_one_output_a_class_and_every_normalisation_layer_counts(images):
    from timm.layers import RmsNorm

    model = load_classifier(f"{UNUSUAL}:convolutional_head").model
    features, logits = model.features_and_logits(images[:3])
    torch.testing.assert_close(model.net[1](features[..., None, None]).flatten(1), logits)
    assert len(normalisation_parameters(torch.nn.Sequential(model, RmsNorm(4)))) == 3


@pytest.fixture
def factories(tmp_path):
    (tmp_path / "factories.py").write_text(FACTORIES)
    return tmp_path / "factories.py"


@pytest.mark.parametrize("name", ["configured", "wrapped", "normalising"])
def test_a_factory_gets_the_pipeline_that_timm_gives_its_model(factories, tmp_path, sample, name):
    import timm

    net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    pipeline = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    pictures = [Image.fromarray(sample[0][0]).resize(sides) for sides in ((333, 251), (240, 401))]
    (tmp_path / "photos").mkdir()
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"photos/{number}.png")
    loaded = load_classifier(f"{factories}:{name}")
    pixels = all_pixels(Dataset(open_source(tmp_path / "photos"), loaded.size, framing=loaded.preprocessing.framing))
    logits = loaded.model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    torch.testing.assert_close(logits, net(torch.stack(list(map(pipeline, pictures)))), atol=1e-3, rtol=0)


def test_a_model_without_a_configuration_is_refused_until_it_has_its_own(dtape, factories, tmp_path, real_photos):
    np.savez(tmp_path / "photos.npz", images=real_photos[0], labels=real_photos[1])
    job = ("adapt", "--data", tmp_path / "photos.npz", "--model", f"{factories}:bare", "--method", "source")
    assert "Give --size" in dtape.error(*job)
    fitting = "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
    assert f"{fitting} fits" in dtape.error(*job, "--size", 224)
    done = dtape(*job, "--size", 224, *fitting.split())
    assert "224 pixels" in done.stderr and "mean 0.485,0.456,0.406" in done.stderr
    assert dtape.json("report")["tables"][0]["rows"][0]["cells"]["mean"]["mean"] <= 25
    with pytest.raises(UserError, match=r"mean=\[0.485"):
        bare = load_classifier(f"{factories}:bare").model.net
        Adapter(bare, "bn", size=224, device="cpu")(torch.from_numpy(real_photos[0][:4]).permute(0, 3, 1, 2) / 255)


def test_wordnet_folders_need_no_class_file(dtape, factories, tmp_path, real_photos):
    for row in read_csv(SHARED / "photos.csv")[:12]:
        (tmp_path / "photos" / row["wnid"]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / row["wnid"] / row["file"]).symlink_to(SHARED / "photos" / row["file"])
    result = dtape.json("adapt", "--data", tmp_path / "photos", "--model", f"{factories}:configured")
    assert set(result["class_folders"].values()) == set(real_photos[1][:12]) and result["mean_error"] <= 25


def test_small_squares_keep_their_size_and_others_need_one(dtape, models, tmp_path, sample):
    job = ("adapt", "--data", tmp_path / "x.npy", "--model", f"{models}:tiny", "--method", "source")
    np.save(tmp_path / "x.npy", sample[0][:4, :28, :28])
    assert dtape.json(*job)["preprocessing"]["size"] == 28
    np.save(tmp_path / "x.npy", sample[0][:4, :28])
    assert "--size" in dtape.error(*job)


def test_a_timm_backbone_is_refused(dtape, factories):
    assert "no classification head" in dtape.error("adapt", "--data", assets.SAMPLE, "--model", f"{factories}:headless")
