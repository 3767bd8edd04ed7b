"""Small stand-ins for the official downloads, and a server for them."""

import io
import pickle
import tarfile
import time
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from operator import setitem
from pathlib import Path

import numpy as np
import torch

from dtape_cli.classifiers import loading
from dtape_cli.classifiers.wide_resnet import WideResNet
from dtape_cli.datasets.fetching import ARCHIVES
from dtape_cli.datasets.imagenet_c import GROUPS
from dtape_cli.datasets.names import CORRUPTIONS
from dtape_cli.digests import file_digest


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, Path):
                member.type, member.linkname = tarfile.SYMTYPE, str(content)
                tar.addfile(member)
            else:
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def write_downloads(folder, images):
    """The model always says class 0, and so do 18 of the 19 labels: that is the published accuracy."""
    images, labels = images[:19], [0] * 18 + [1]
    arrays = {f"CIFAR-10-C/{name}.npy": npy(np.tile(images, (5, 1, 1, 1))) for name in CORRUPTIONS}
    write_tar(folder / "CIFAR-10-C.tar", arrays | {"CIFAR-10-C/labels.npy": npy(np.tile(labels, 5))})
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(19, -1), "labels": labels}
    write_tar(folder / "cifar-10-python.tar.gz", {"cifar-10-batches-py/test_batch": pickle.dumps(batch, 3)})
    weights = WideResNet(10, 1).state_dict()
    weights["fc.bias"][0] = 100
    torch.save({"state_dict": weights}, folder / "Standard.pt")


def patch_catalogue(folder, setitem=setitem):
    for catalogue, name, archive in [(one, *item) for one in (ARCHIVES, GROUPS) for item in one.items()]:
        if (folder / archive.file).exists():
            setitem(
                catalogue,
                name,
                replace(archive, checksum=f"md5:{file_digest(folder / archive.file, 'md5')}", size=10**7),
            )
    setitem(vars(loading), "WideResNet", partial(WideResNet, 10, 1))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.server.folder / Path(self.path).name
        if not path.is_file():
            return self.send_error(404)
        if self.server.is_down or "Mozilla" in self.headers["User-Agent"]:
            return self.send_error(503)
        start, content = int(self.headers.get("Range", "bytes=0-")[6:-1]), path.read_bytes()
        self.server.requests.append((path.name, start))
        start *= self.server.heeds_ranges
        if start >= len(content):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        content = content[start : self.server.cut_after]
        for offset in range(0, len(content), 2**18):
            self.wfile.write(content[offset : offset + 2**18])
            time.sleep(self.server.pause)

    def log_message(self, *_):
        pass


class Mirror(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.cut_after, self.pause = [], None, 0
        self.heeds_ranges, self.is_down = True, False

    def handle_error(self, *_):
        """Clients hang up, or are killed."""
