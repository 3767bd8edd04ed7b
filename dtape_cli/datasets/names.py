"""The names that CIFAR-10 and CIFAR-10-C fix."""

CORRUPTIONS = (
    "gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur",
    "snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression",
)  # fmt: skip
VALIDATION_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
ALL_CORRUPTIONS = CORRUPTIONS + VALIDATION_CORRUPTIONS
SEVERITIES = (1, 2, 3, 4, 5)
CIFAR_SIZE = 32
IMAGENET_C_SIZE = 224
LARGEST_SMALL = 64  # pixels a side; larger images take after ImageNet-C
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
