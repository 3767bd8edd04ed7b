"""The embedded sample and classifier, made by the scripts in scripts/, and the model from `dtape train`."""

from pathlib import Path

EMBEDDED = "embedded"  # what users call the sample and the classifier
SAMPLE_NAME = "embedded sample (generated, model-labelled)"
SAMPLE = Path(__file__).with_name("sample.npz")
PHOTO_MODEL = Path(__file__).with_name("photo")
CLASSIFIER = Path(__file__).with_name("classifier.safetensors")
