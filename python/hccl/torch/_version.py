"""Which PyTorch this is."""

import torch

TORCH_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
