"""Running `source`, `bn`, the default and its saved model through the command, on one stream."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from typer.testing import CliRunner

from dtape_cli.cli.app import app

MOST_HARM, MOST_HARM_WHEN_CLEAN = 3, 1  # points
FACTORY = "from benchmarks.harm.tasks import network\n\ndef build():\n    return network({}, {!r}, {!r})\n"


@dataclass
class Score:
    source: float
    bn: float
    default: float
    saved: float
    parts: dict
    is_clean: bool

    @property
    def harm(self):
        """Points behind the better of `source` and `bn`; on clean data, behind `source`."""
        return self.default - (self.source if self.is_clean else min(self.source, self.bn))

    @property
    def is_harmless(self):
        most = MOST_HARM_WHEN_CLEAN if self.is_clean else MOST_HARM
        return round(self.harm, 6) <= most and self.saved <= self.source


def save_model(task, net, folder):
    """Returns the model's spec and its weights, as a user would bring them."""
    (folder / "net.py").write_text(FACTORY.format(net[-1].out_features, task.norm, task.head))
    torch.save(net.state_dict(), folder / "net.pt")
    return f"{folder / 'net.py'}:build", folder / "net.pt"


def score(model, weights, images, labels, is_clean, folder, workdir, options=()):
    """No run sees the labels, so none can choose by them. `options` are for the default's run."""
    data, predictions, saved = (Path(folder, name) for name in ("x.npy", "p.csv", "saved.safetensors"))
    np.save(data, images)

    def run(weights, *arguments):
        command = ["adapt", "--data", data, "--model", model, *(("--weights", weights) if weights else ()), *arguments]
        command += ["--predictions", predictions, "--force", "--json", "--workdir", workdir, "--size", images.shape[1]]
        done = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        predicted = np.loadtxt(predictions, delimiter=",", skiprows=1, usecols=1, ndmin=1)
        return 100 * float((predicted != labels).mean()), json.loads(done.stdout)

    source, bn = (run(weights, "--method", method)[0] for method in ("source", "bn"))
    default, result = run(weights, "--save-model", saved, *options)
    return Score(source, bn, default, run(saved, "--method", "source")[0], result["parts"], is_clean)
