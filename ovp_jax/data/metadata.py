"""Separates the pixel data of PNG and JPEG files from their metadata."""

import zlib

from PIL import ExifTags, Image

PNG_SIGNATURE, JPEG_SIGNATURE = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"

_PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT"}
_JPEG_METADATA_MARKERS = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP0 and APP14 define the color space
_JPEG_START_OF_SCAN, _JPEG_END_OF_IMAGE = 0xDA, b"\xff\xd9"
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def get_transposition(image: Image.Image) -> Image.Transpose | None:
    """Returns the transposition that the EXIF orientation of the loaded `image` specifies, if readable."""
    # ImageOps.exif_transpose also serializes all other tags, and raises if any is malformed.
    try:
        return _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's EXIF parser raises many exception types
        return None


def remove_metadata(content: bytes) -> bytes:
    """Returns the PNG or JPEG file `content` with no metadata other than EXIF."""
    if content.startswith(PNG_SIGNATURE):
        return _remove_png_metadata(content)
    segments, scan_offset = _parse_jpeg_header(content)
    retained_segments = [
        segment for segment in segments if segment[1] not in _JPEG_METADATA_MARKERS or segment[4:8] == b"Exif"
    ]
    return b"".join([JPEG_SIGNATURE, *retained_segments, content[scan_offset:]])


def get_jpeg_scan_data(content: bytes) -> bytes:
    """Returns the compressed pixels of the first image in the JPEG file `content`."""
    _, scan_offset = _parse_jpeg_header(content)
    return content[scan_offset:].partition(_JPEG_END_OF_IMAGE)[0]


def _parse_jpeg_header(content: bytes) -> tuple[list[bytes], int]:
    """Returns the segments before the first scan, and the offset of that scan."""
    segments, offset = [], len(JPEG_SIGNATURE)
    while offset + 4 <= len(content) and content[offset] == 0xFF:
        if content[offset + 1] in (_JPEG_START_OF_SCAN, 0xFF):
            break
        end = offset + 2 + int.from_bytes(content[offset + 2 : offset + 4])
        segments.append(content[offset:end])
        offset = end
    return segments, offset


def _remove_png_metadata(content: bytes) -> bytes:
    chunks, offset = [PNG_SIGNATURE], len(PNG_SIGNATURE)
    while offset < len(content):
        chunk = content[offset : offset + 12 + int.from_bytes(content[offset : offset + 4])]
        is_valid_exif = chunk[4:8] == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if chunk[4:8] in _PNG_PIXEL_CHUNKS or is_valid_exif:
            chunks.append(chunk)
        offset += len(chunk)
    return b"".join(chunks)
