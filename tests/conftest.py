import os
import runpy
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from helpers import SHARED, Command, save_tiny_diffusion

from dtape_cli import assets
from dtape_cli.allocator import tune_allocator
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.settings import DDPM, PHOTO

tune_allocator()  # as the command does, but before any test has made a tensor
if "PYTEST_XDIST_WORKER" in os.environ:  # one core a worker
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
# Some mirrors ask for a timeout of years, which overflows in the Hub's HTTP client as it connects.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with Ctrl-C ignored

MODELS = """
import torch
from torch import nn

def tiny(classes=10, norm=nn.BatchNorm2d):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 4), norm(8), nn.ReLU(), nn.Dropout(0.5),
        nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, classes)
    )

def three(): return tiny(3)
def hundred(): return tiny(100)
def grouped(): return tiny(norm=lambda width: nn.GroupNorm(2, width))
def probabilities(): return nn.Sequential(tiny(), nn.Softmax(1))
def scripted(): return nn.Sequential(tiny(), torch.jit.ScriptModule())
def parallel(): return nn.DataParallel(tiny())
def nothing(): return None

def talkative():
    print("building")
    return tiny()

class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm1d(64), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.norm(self.conv(x).view(len(x), -1)))
"""


@pytest.fixture(scope="session")
def tiny_diffusion(tmp_path_factory):
    return save_tiny_diffusion(tmp_path_factory.mktemp("diffusion"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "models.py"
    path.write_text(MODELS)
    return path


@pytest.fixture
def dtape(request, tmp_path):
    """The command, in a fresh workspace whose default diffusion model is a tiny one."""
    spawns = request.node.get_closest_marker("spawns")
    diffusion = PHOTO if spawns else request.getfixturevalue("tiny_diffusion")
    command = Command(tmp_path / "workspace")
    command.workdir.mkdir()
    (command.workdir / "dtape.toml").write_text(f"diffusion = '{diffusion}'\ndevice = 'cpu'\n")
    return command


@pytest.fixture(scope="session")
def sample():
    with np.load(assets.SAMPLE) as archive:
        return archive["images"], archive["labels"].astype(np.int64)


@pytest.fixture(scope="session")
def images(sample):
    return to_tensor(sample[0])


@pytest.fixture
def embedded():
    return load_classifier(assets.EMBEDDED).model


@pytest.fixture
def tiny_model(models):
    return load_classifier(f"{models}:tiny").model


@pytest.fixture(scope="session")
def benchmark_folder(tmp_path_factory, sample):
    """Two corruptions of 40 images, in the official layout."""
    from dtape_cli.datasets.corruptions import corrupt

    folder = tmp_path_factory.mktemp("data") / "CIFAR-10-C"
    folder.mkdir()
    for name in ("gaussian_noise", "fog"):
        np.save(folder / f"{name}.npy", np.concatenate([corrupt(sample[0][:40], name, s) for s in range(1, 6)]))
    np.save(folder / "labels.npy", np.tile(sample[1][:40], 5).astype(np.uint8))
    return folder


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    if not SHARED.exists():
        pytest.skip("needs the real CIFAR-10 images and ResNets in ../shared/data")
    folder = tmp_path_factory.mktemp("real")
    subprocess.run([sys.executable, SHARED / "unpack.py", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def real_photos():
    """Images at 224 pixels, and their ImageNet labels."""
    if not SHARED.exists():
        pytest.skip("needs the photographs in ../shared/data")
    return runpy.run_path(SHARED / "unpack.py")["read_photos"](0, 40)


@pytest.fixture(scope="session")
def real_ddpm():
    from dtape_cli.diffusion.unet.checkpoint import obtain_checkpoint

    return obtain_checkpoint(DDPM)


@pytest.fixture
def mirror(tmp_path, sample):
    from mirror import Mirror, write_downloads

    (tmp_path / "mirror").mkdir()
    write_downloads(tmp_path / "mirror", sample[0])
    with Mirror(tmp_path / "mirror") as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
