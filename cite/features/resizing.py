"""A photo as the square of bytes that a frozen encoder takes."""

from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

REDUCING_GAP = 3  # averaging blocks down to so many times the wanted size does not show


def stretched(photo: Image.Image, side: int, device: torch.device) -> Tensor:
    """As Pillow's bicubic resizing, and many times as fast."""
    across, down = (max(1, length // (REDUCING_GAP * side)) for length in photo.size)
    channels = torch.from_numpy(np.array(photo.reduce((across, down)))).permute(2, 0, 1)
    resize = partial(F.interpolate, size=(side, side), mode="bicubic", antialias=True)
    if device.type == "cpu":
        resized = resize(channels[None])
    else:  # only a CPU resizes bytes
        resized = resize(channels[None].to(device).float()).round_().clamp_(0, 255).byte()
    return resized[0].permute(1, 2, 0)
