import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from ovp_jax.data import load_dataset, read_batch, read_image, resize
from ovp_jax.data.images import decode_image
from ovp_jax.errors import InputError

ORANGE = (255, 102, 0)


def make_solid_image(mode, color):
    return Image.new(mode, (3, 2), color)


@pytest.mark.parametrize(
    ("name", "image", "options", "pixel"),
    [
        ("rgb.bmp", make_solid_image("RGB", ORANGE), {}, ORANGE),
        ("rgb.webp", make_solid_image("RGB", ORANGE), {"lossless": True}, ORANGE),
        ("gray.png", make_solid_image("L", 90), {}, [90]),
        ("bilevel.png", make_solid_image("1", 1), {}, [255]),
        ("palette.gif", make_solid_image("P", ORANGE), {}, ORANGE),
        ("transparent-palette.png", make_solid_image("P", ORANGE), {"transparency": 0}, [255, 255, 255]),
        ("alpha.png", make_solid_image("RGBA", (255, 0, 0, 102)), {}, [255, 153, 153]),
        ("gray-alpha.png", make_solid_image("LA", (0, 102)), {}, [153]),
        ("cmyk.jpg", make_solid_image("CMYK", (0, 153, 255, 0)), {"quality": 100}, ORANGE),
        ("16-bit.png", make_solid_image("I;16", 90 * 257), {}, [90]),
        ("16-bit.tiff", make_solid_image("I;16B", 90 * 257), {}, [90]),
        ("16-bit.pgm", make_solid_image("I;16", 90 * 257), {}, [90]),
        (
            "camera.mpo",
            make_solid_image("L", 90),
            {"save_all": True, "append_images": [make_solid_image("L", 0)]},
            [90],
        ),
    ],
)
def test_read_image_converts_mode_to_8_bit(tmp_path, name, image, options, pixel):
    image.save(tmp_path / name, **options)
    expected = np.full((2, 3, len(pixel)), pixel, np.uint8)
    np.testing.assert_array_equal(read_image(tmp_path / name), expected, strict=True)


@pytest.mark.parametrize("name", ["rotated.png", "rotated.tiff"])
def test_exif_rotation_is_applied(tmp_path, name):
    expected = np.arange(6, dtype=np.uint8).reshape(2, 3)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(expected)).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / name)[..., 0], expected)


@pytest.mark.parametrize(
    ("name", "image", "options", "message"),
    [
        ("float.tiff", make_solid_image("F", 0.5), {}, "32-bit"),
        (
            "stack.tiff",
            make_solid_image("L", 0),
            {"save_all": True, "append_images": [make_solid_image("L", 9)]},
            "several frames",
        ),
        ("oversized.png", Image.new("1", (20, 20)), {}, "exceeds limit"),
    ],
)
def test_unsupported_images_are_rejected(tmp_path, monkeypatch, name, image, options, message):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    image.save(tmp_path / name, **options)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_image(tmp_path / name)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)])
def test_resize_crops_center_and_preserves_aspect_ratio(channels, axes):
    wide = np.zeros((16, 48, channels), np.uint8)
    wide[:, 24:] = 200
    wide[:, :8] = wide[:, -8:] = 99  # outside the central square
    resized = resize(wide.transpose(axes), 8).transpose(axes)
    assert resized.shape == (8, 8, channels)
    assert (resized[:, :2] == 0).all()
    assert (resized[:, -2:] == 200).all()


def test_resize_to_same_size_is_identity():
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    np.testing.assert_array_equal(resize(pixels, 8), pixels)


def encode_image(pixels, image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_png_chunk(chunk_type, content):
    return (
        struct.pack(">I", len(content))
        + chunk_type
        + content
        + struct.pack(">I", zlib.crc32(chunk_type + content))
    )


def encode_16_bit_png(pixels):
    """Returns `pixels` as a 16-bit PNG, which Pillow cannot write in color."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, 2 if channels == 3 else 0, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = [(b"IHDR", header), (b"IDAT", rows), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_png_chunk(*chunk) for chunk in chunks)


@pytest.mark.parametrize("metadata", [{"exif": b"not a TIFF header"}, {"icc_profile": bytes(3 * 2**19)}])
def test_png_with_unusual_metadata_is_read(metadata):
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    np.testing.assert_array_equal(read_image(encode_image(pixels, "PNG", **metadata)), pixels)


def test_orientation_is_applied_despite_malformed_exif_tag():
    ascii_type, short_type = 2, 3
    orientation = struct.pack("<HHII", ExifTags.Base.Orientation, short_type, 1, 6)
    text_resolution = struct.pack("<HHI4s", ExifTags.Base.XResolution, ascii_type, 4, b"300")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + text_resolution + bytes(4)
    pixels = np.arange(128, dtype=np.uint8).reshape(8, 16)
    expected = np.rot90(read_image(encode_image(pixels, "JPEG")), -1)
    np.testing.assert_array_equal(read_image(encode_image(pixels, "JPEG", exif=exif)), expected)


@pytest.mark.parametrize(
    "chunk",
    [
        encode_png_chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(2**21))),
        encode_png_chunk(b"pHYs", b"\0"),
        encode_png_chunk(b"tEXt", b"note\0text")[:-4] + bytes(4),
    ],
    ids=["large_text", "truncated_resolution", "wrong_checksum"],
)
def test_malformed_png_chunk_is_ignored(chunk):
    expected, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    content = encode_image(np.rot90(expected), "PNG", exif=exif)
    np.testing.assert_array_equal(read_image(content[:33] + chunk + content[33:])[..., 0], expected)


def test_truncated_jpeg_color_profile_is_ignored():
    content = encode_image(np.arange(64, dtype=np.uint8).reshape(8, 8), "JPEG")
    segment = b"\xff\xe2\x00\x0eICC_PROFILE\0"
    np.testing.assert_array_equal(read_image(content[:2] + segment + content[2:]), read_image(content))


@pytest.mark.parametrize("side", [64, 1040])
def test_jpeg_digest_is_independent_of_size_and_metadata(side):
    pixels = resize(np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8), side)
    contents = encode_image(pixels, "JPEG"), encode_image(pixels, "JPEG", comment="edited")
    digests = {decode_image(content, size=size).digest for content in contents for size in (None, 4, 48)}
    assert len(digests) == 1
    assert decode_image(encode_image(~pixels, "JPEG")).digest not in digests


def test_digest_is_independent_of_lossless_format():
    content = encode_image(np.arange(64, dtype=np.uint8).reshape(8, 8), "JPEG")
    gray = read_image(content)
    contents = content, encode_image(gray[..., 0], "PNG"), encode_image(gray.repeat(3, axis=2), "BMP")
    assert len({decode_image(content).digest for content in contents}) == 1


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("maximum", [1023, 4095, 65535])
def test_16_bit_images_with_narrow_range_are_rejected(tmp_path, caplog, channels, maximum):
    images = np.random.default_rng(0).integers(maximum, size=(4, 4, 4, channels))
    images[0, 0, 0] = maximum
    paths = [tmp_path / f"images/{index % 2}/{index}.png" for index in range(4)]
    for path, pixels in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_16_bit_png(pixels))
    np.testing.assert_array_equal(read_batch(paths, (4, 4, channels), resize=False), images >> 8)
    assert ("16-bit images range" in caplog.text) == (maximum < 65535)
    if maximum < 65535:
        with pytest.raises(InputError, match=f"4 16-bit images range from 0 to {maximum}.*0.png"):
            load_dataset(tmp_path / "images")
    caplog.clear()
    assert len(load_dataset(tmp_path / "images", legacy=maximum < 65535).train) == 2
    assert ("16-bit images range" in caplog.text) == (maximum < 65535)


def test_resize_to_non_square_shape():
    pixels = np.zeros((16, 64, 1), np.uint8)
    pixels[:, 32:] = 200
    pixels[:, :8] = pixels[:, -8:] = 99  # outside the central 2:1 region
    assert resize(pixels, (4, 8))[:, [0, -1], 0].tolist() == [[0, 200]] * 4
