"""The embedded sample and classifier, made by the scripts in scripts/."""

from pathlib import Path

EMBEDDED = "embedded"  # what --data and --model call them
SAMPLE_NAME = "embedded sample (generated, model-labelled)"
SAMPLE = Path(__file__).with_name("sample.npz")
CLASSIFIER = Path(__file__).with_name("classifier.safetensors")
