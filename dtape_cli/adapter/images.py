"""From the images that a program gives to one batch."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.datasets.pictures import upright
from dtape_cli.datasets.pixels import Framing, fit_picture, image_keys, images_digest
from dtape_cli.devices import to_pixels, to_tensor
from dtape_cli.errors import UserError
from dtape_cli.methods.clean import CleanImages

Images = Tensor | Image.Image | Sequence[Image.Image]


def require_images(images: Tensor) -> None:
    is_batch = isinstance(images, Tensor) and images.is_floating_point() and images.ndim == 4 and len(images) > 0
    if not is_batch or images.shape[1] != 3 or images.shape[2] != images.shape[3]:
        raise UserError("Give the images as a float tensor of shape (N, 3, side, side).")
    if not (images.min() >= 0 and images.max() <= 1):
        raise UserError("The images have values outside [0, 1]. Give them without normalisation.")


def as_batch(images: Images, size: int, framing: Framing | None) -> Tensor:
    """Pictures are prepared as the command prepares files. Without a framing, the model's size is only assumed."""
    if isinstance(images, Tensor):
        require_images(images)
        if images.shape[2] != size:
            side = images.shape[2]
            raise UserError(f"The images have {side} pixels a side, not {size}. Resize them, or give `size={side}`.")
        return images
    pictures = [images] if isinstance(images, Image.Image) else images
    if not (isinstance(pictures, Sequence) and pictures and all(isinstance(one, Image.Image) for one in pictures)):
        raise UserError("Give the images as a float tensor of shape (N, 3, side, side), or as a list of PIL images.")
    if any(picture.mode.startswith(("I", "F")) for picture in pictures):
        raise UserError("One picture of over 8 bits does not say which value is white. Give a float tensor in [0, 1].")
    if framing is None and any(picture.size != (size, size) for picture in pictures):
        raise UserError("The classifier does not say what size it takes. Give `size`, with `mean` and `std` if needed.")
    fitted = [fit_picture(upright(picture, picture), size, framing or Framing()) for picture in pictures]
    return to_tensor(np.stack(fitted))


def as_clean(
    images: Tensor, labels: Sequence[int] | Tensor | None, classifier: Classifier, batch_size: int | None
) -> CleanImages:
    pixels, device = to_pixels(images), classifier.mean.device
    classes = None if labels is None else torch.as_tensor(labels).long().cpu()
    is_fitting = classes is None or (
        classes.shape == (len(pixels),) and 0 <= classes.min() <= classes.max() < classifier.classes
    )
    if not is_fitting:
        raise UserError(f"Give `clean_labels` one class from 0 to {classifier.classes - 1} for each clean image.")
    digest = images_digest([image_keys(pixels)], None if classes is None else classes.numpy())
    return CleanImages(
        lambda rows: to_tensor(pixels[rows.numpy()], device), len(pixels), classes, digest, batch_size or 0
    )
