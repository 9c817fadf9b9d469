"""64-bit digests that identify an image by its content.

Model files store these digests, so a change to their definition invalidates every training record.
"""

from __future__ import annotations

import hashlib
import struct
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import UInt8


def compute_digest(pixels: UInt8[np.ndarray, "height width channels"]) -> int:
    """Returns the digest of the shape and values of `pixels`. Grayscale stored as RGB counts as grayscale."""
    height, width, channels = pixels.shape
    # The central pixel rules out most color images without a full comparison.
    if channels == 3 and len(set(pixels[height // 2, width // 2].tolist())) == 1:
        pixels = pixels[..., :1] if (pixels == pixels[..., :1]).all() else pixels
    return compute_bytes_digest(struct.pack("<II", height, width) + pixels.tobytes())


def compute_bytes_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
