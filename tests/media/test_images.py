import base64
import struct
import subprocess
import sys
import zlib

import cv2
import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from crispseg.errors import CrispsegError
from crispseg.media import image_size, read_header, read_image, turn_upright

PHOTO = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
# 32×16, red on the left and blue on the right, stored with a quarter turn clockwise to apply.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAcdtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAADRpbG9jAAAAAERAAAIAAQAAAAAB6wABAAAAAAAAADYAAgAAAAACIQABAAAAAAAAACQAAAA4aWluZgAAAAAA"
    "AgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAABBmlwcnAAAADl"
    "aXBjbwAAAHVodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAp"
    "QgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbqrprm4CGgwIAAAAyAAAADAIRiAAEABkQBwXPBiQAAABNjb2xybmNseAABAA0A"
    "BoAAAAAUaXNwZQAAAAAAAABAAAAAQAAAAChjbGFwAAAAIAAAAAEAAAAQAAAAAf///+AAAAAC////0AAAAAIAAAAQcGl4"
    "aQAAAAADCAgIAAAACWlyb3QDAAAAGWlwbWEAAAAAAAAAAQABBoECAwWEhgAAABppcmVmAAAAAAAAAA5jZHNjAAIAAQAB"
    "AAAAYm1kYXQAAAAyKAGvGSFyUkDvXaW//4jK/5iBf67ZO//cGuvrVC/4agVK2rXyot9mgKt2Z/Qopu1urYAAAAAGRXhp"
    "ZgAATU0AKgAAAAgAAQESAAMAAAABAAYAAAAAAAA="
)


def save(path, image, orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    image.save(path, **options)
    return path


def plain_read(path):
    with path.open("rb") as file:
        return np.asarray(ImageOps.exif_transpose(Image.open(file)).convert("RGB"))


def assert_read_as(expected, *sources):
    for source in sources:
        pixels = read_image(source)
        assert pixels.dtype == np.uint8
        assert pixels.flags.c_contiguous
        assert np.array_equal(pixels, expected)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_read_upright(tmp_path, suffix, orientation):
    path = save(tmp_path / f"a.{suffix}", Image.fromarray(PHOTO), orientation)
    with Image.open(path) as image:
        assert_read_as(plain_read(path), path, str(path), path.read_bytes(), image, image)
    assert image_size(path) == ((40, 24) if orientation >= 5 else (24, 40))


def test_unrotated_pixels_are_there_for_labels_drawn_on_them(tmp_path):
    path = save(tmp_path / "a.png", Image.fromarray(PHOTO), 6)
    header = read_header(path)
    assert (header.stored_size, header.orientation, header.size) == ((24, 40), 6, (40, 24))
    assert np.array_equal(read_image(path, upright=False), PHOTO)


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.int64, np.float64])
def test_label_images_turn_like_photos(dtype):
    ids = (PHOTO[..., 0] % 5 * 60).astype(dtype)
    turned = turn_upright(ids, 6)
    assert turned.dtype == dtype
    assert np.array_equal(turned, np.rot90(ids, -1))


@pytest.mark.parametrize("options", [{"orientation": 0}, {"exif": b"Exif\0\0nonsense"}])
def test_broken_exif_means_no_turn(tmp_path, options):
    assert_read_as(PHOTO, save(tmp_path / "a.png", Image.fromarray(PHOTO), **options))


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bits_are_stretched(tmp_path, suffix):
    deep = np.array([[1000, 1600, 2800, 4000]], np.uint16)
    path = save(tmp_path / f"a.{suffix}", Image.fromarray(deep))
    expected = np.dstack([[[0, 51, 153, 255]]] * 3)
    with Image.open(path) as image:
        assert_read_as(expected, path, image, deep, deep.astype(">u2"), deep / 65535)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_colour_keeps_its_low_bits(tmp_path, suffix):
    deep = PHOTO.astype(np.uint16) * 11 + 1000
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), deep[..., ::-1])
    assert_read_as(PHOTO, tmp_path / f"a.{suffix}", deep)


@pytest.mark.parametrize(
    "encode",
    [
        pytest.param(lambda x: b"P6 40 24 4095\n" + x.astype(">u2").tobytes(), id="12-bit PPM"),
        pytest.param(lambda x: b"P6 40 24 65535\n" + x.astype(">u2").tobytes(), id="16-bit PPM"),
        pytest.param(imagecodecs.jpeg2k_encode, id="JPEG 2000"),
        pytest.param(imagecodecs.png_encode, id="PNG"),
    ],
)
def test_12_bit_color_is_stretched_from_a_path_or_a_pil_image(tmp_path, encode):
    (path := tmp_path / "a").write_bytes(encode(PHOTO.astype(np.uint16) * 11 + 1000))
    with Image.open(path) as image:
        assert_read_as(PHOTO, path, image)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.int64, np.float32])
@pytest.mark.parametrize("fourth", [255, 4095, 65_535, PHOTO[..., 0] * 9.0])
def test_an_opaque_or_infrared_fourth_channel_leaves_the_colors(dtype, fourth):
    array = np.dstack([PHOTO, np.broadcast_to(fourth, PHOTO.shape[:2])]).astype(dtype)
    assert_read_as(PHOTO, array)


def test_values_that_are_not_finite_are_black():
    assert_read_as(np.dstack([[[0, 0, 0, 255]]] * 3), np.array([[np.nan, np.inf, 2, 3]]))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *[("L", "png"), ("L", "jpg"), ("1", "png"), ("P", "png"), ("P", "gif"), ("LA", "png")],
        *[("RGBA", "png"), ("CMYK", "jpg"), ("CMYK", "tif"), ("RGB", "webp"), ("RGB", "bmp")],
        ("RGB", "avif"),
    ],
)
def test_every_mode_gives_the_same_pixels_every_way(tmp_path, mode, suffix):
    path = save(tmp_path / f"사진 é.{suffix.upper()}", Image.fromarray(PHOTO).convert(mode))
    with Image.open(path) as image:
        # An array has no room to say that it holds palette indices or inks.
        array = np.asarray(image.convert("RGB") if mode in ("P", "CMYK") else image)
        assert_read_as(plain_read(path), path, image, array)


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_transparent_pixels_are_shown_on_white(tmp_path, suffix):
    rgba = np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [5, 55, 255, 51]]], np.uint8)
    path = save(tmp_path / f"a.{suffix}", Image.fromarray(rgba), lossless=True)
    expected = [[[10, 20, 30], [255, 255, 255], [205, 215, 255]]]
    assert_read_as(expected, path, Image.fromarray(rgba), rgba)


def test_heic_is_turned_once_whatever_its_suffix(tmp_path):
    path = tmp_path / "phone.jpg"
    path.write_bytes(HEIC)
    pixels = read_image(path)
    assert pixels.shape[:2] == image_size(path) == (32, 16)
    assert (pixels[4, 8].argmax(), pixels[28, 8].argmax()) == (0, 2)


def test_views_of_arrays_become_contiguous():
    assert_read_as(PHOTO[::2, :, ::-1], PHOTO[::2, :, ::-1])


@pytest.mark.parametrize("source", [np.zeros((3, 8, 8)), np.zeros((0, 4)), np.array([["a"]]), None])
def test_what_is_no_image_is_refused(source):
    with pytest.raises(CrispsegError, match="an image"):
        read_image(source)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp", "heic"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.9])
@pytest.mark.filterwarnings("ignore:(Corrupt EXIF|Truncated File)")
def test_a_cut_file_is_named_in_one_line(tmp_path, capfd, suffix, kept):
    path = tmp_path / f"cut.{suffix}"
    whole = HEIC if suffix == "heic" else save(path, Image.fromarray(PHOTO)).read_bytes()
    path.write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(CrispsegError, match=rf"\Acannot read .*cut\.{suffix}: .*\Z"):
        read_image(path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("read", [read_image, image_size])
def test_a_missing_file_is_named(tmp_path, read):
    with pytest.raises(CrispsegError, match=r"gone\.jpg: No such file"):
        read(tmp_path / "gone.jpg")


def png_header(height, width):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    return b"\x89PNG\r\n\x1a\n" + chunk + b"\0\0\0\0IDAT"


@pytest.mark.filterwarnings("error")
def test_the_pixel_limit_is_judged_from_the_header():
    assert image_size(png_header(15_000, 20_000)) == (15_000, 20_000)
    with pytest.raises(CrispsegError, match="300 megapixels"):
        read_image(png_header(15_001, 20_000))


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "jpg"), ("CMYK", "jpg"), ("RGB", "png")])
@pytest.mark.filterwarnings("error")
def test_pillows_own_pixel_limit_does_not_apply(tmp_path, monkeypatch, mode, suffix):
    path = save(tmp_path / f"a.{suffix}", Image.fromarray(PHOTO).convert(mode), 6)
    expected = plain_read(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert_read_as(expected, path)
    assert (image_size(path), Image.MAX_IMAGE_PIXELS) == ((40, 24), 10)


def test_importing_and_reading_change_no_process_wide_setting():
    script = """
import sys, warnings, numpy, cv2
from PIL import Image
before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
from crispseg.media import read_image
read_image(sys.stdin.buffer.read())
assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == before and "HEIF" not in Image.OPEN
"""
    assert subprocess.run([sys.executable, "-c", script], input=HEIC).returncode == 0
