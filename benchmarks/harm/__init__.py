"""Does the default method do harm? Small tasks unlike CIFAR-10, each scored against `source` and `bn`."""
