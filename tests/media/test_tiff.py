import struct
from contextlib import suppress
from io import BytesIO

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from crispseg.errors import CrispsegError
from crispseg.media import (
    ImageReference,
    describe_default_channels,
    parse_channels,
    read_header,
    read_image,
    read_raw_pages,
    tiff,
)
from tests.stubs import blob_model

BANDS = np.random.default_rng(0).integers(0, 256, (24, 40, 5), np.uint8)
BANDS[0, 0], BANDS[0, 1] = 0, 255  # So that min-max scaling restores every band.
RGB, GRAY = BANDS[..., :3], BANDS[..., [0, 0, 0]]
DEEP = BANDS.astype(np.uint16) * 11 + 1000
PLANES = DEEP.transpose(2, 0, 1)
BAND_OPTIONS = {"photometric": "minisblack", "planarconfig": "contig"}


def encode_tiff(values, **options):
    tifffile.imwrite(stream := BytesIO(), values, **options)
    return stream.getvalue()


@given(
    st.sampled_from(["u2", "i2", "u4", "i8", "f2", "f4", "f8"]),
    st.sampled_from(["contig", "separate"]),
    st.sampled_from([None, "lzw", "zlib", "packbits"]),
    st.sampled_from("<>"),
    st.sampled_from([None, (16, 16)]),
    st.integers(3, 5),
)
def test_every_layout_gives_the_first_three_bands(
    dtype, planarconfig, compression, byteorder, tile, band_count
):
    values = BANDS[..., :band_count].astype(dtype)
    values = values if planarconfig == "contig" else values.transpose(2, 0, 1)
    options = {"compression": compression, "byteorder": byteorder, "tile": tile}
    file = encode_tiff(values, photometric="minisblack", planarconfig=planarconfig, **options)
    assert np.array_equal(read_image(file), RGB)
    assert read_header(file).channel_count == band_count


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (DEEP[..., :4], {"photometric": "rgb", "extrasamples": [0]}, RGB),
        (BANDS[..., :4], {"photometric": "rgb", "extrasamples": [0]}, RGB),
        (DEEP[..., :4], {"photometric": "rgb"}, RGB),  # Declared as alpha by default.
        (PLANES[:3], {"photometric": "rgb", "planarconfig": "separate"}, RGB),
        (DEEP[..., :3] / np.float32(7), {"photometric": "rgb", "bigtiff": True}, RGB),
        (DEEP[..., 0], {"photometric": "miniswhite"}, ~GRAY),
        (BANDS[..., 0], {"photometric": "miniswhite"}, ~GRAY),
        (BANDS[..., 0] >> 4, {"bitspersample": 4}, (GRAY >> 4) * 17),
        (DEEP[..., :2], BAND_OPTIONS, RGB * [1, 1, 0]),
        (DEEP, {}, RGB),
        (PLANES, {"imagej": True, "metadata": {"axes": "CYX"}}, RGB),
        (PLANES[:2], {"ome": True, "metadata": {"axes": "CYX"}}, RGB * [1, 1, 0]),
    ],
)
def test_colors_follow_the_tags(values, options, expected):
    assert np.array_equal(read_image(encode_tiff(values, **options)), expected)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *[(mode, "tiff_lzw") for mode in ("1", "L", "P", "LA", "RGBA", "CMYK", "LAB")],
        *[("1", "group4"), ("RGB", "jpeg"), ("YCbCr", "jpeg"), ("CMYK", "jpeg")],
    ],
)
def test_ordinary_files_decode_as_in_pillow(mode, compression):
    image = Image.fromarray(BANDS[..., :4] if "A" in mode[-1] else RGB).convert(mode)
    image.save(stream := BytesIO(), "TIFF", compression=compression)
    expected = read_image(Image.open(stream).copy())
    assert np.abs(read_image(stream.getvalue()).astype(int) - expected).max() <= 1


def test_premultiplied_alpha_is_shown_on_white():
    rgba = np.array([[[10, 20, 30, 255], [1, 11, 51, 51]]], np.uint8)
    file = encode_tiff(rgba, photometric="rgb", extrasamples=[1])
    assert read_image(file).tolist() == [[[10, 20, 30], [205, 215, 255]]]


@pytest.mark.parametrize(("dtype", "nodata"), [("u2", 0), ("u2", 65_535), ("f4", -99.9)])
def test_declared_nodata_does_not_set_the_range(dtype, nodata):
    values, expected = DEEP[..., 0].astype(dtype), GRAY.copy()
    values[12:], expected[12:] = nodata, 0
    file = encode_tiff(values, extratags=[(42113, "s", 0, str(nodata))])
    assert np.array_equal(read_image(file), expected)


def test_channels_select_bands():
    file = encode_tiff(DEEP, **BAND_OPTIONS)
    for source in file, DEEP:
        assert np.array_equal(read_image(source, channels=(5, 1, 2)), BANDS[..., [4, 0, 1]])
        assert np.array_equal(read_image(source, channels=[4]), BANDS[..., [3, 3, 3]])
    assert "1,2,3 of 5" in describe_default_channels(read_header(file))
    assert describe_default_channels(read_header(encode_tiff(BANDS[..., :4]))) is None
    with pytest.raises(CrispsegError, match="channel 6 was requested, but the image has 5"):
        read_image(file, channels=parse_channels("1, 6"))


@pytest.mark.parametrize("text", ["", "0", "1,2,3,4", "red", "-1", "1.5"])
def test_invalid_channels_are_refused(text):
    with pytest.raises(CrispsegError, match="counted from 1"):
        parse_channels(text)


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"imagej": True, "truncate": True, "byteorder": ">"}),
        ("CTZYX", {"ome": True, "compression": "zlib", "photometric": "minisblack"}),
        ("TZYXS", {"photometric": "rgb"}),
    ],
)
def test_a_hyperstack_has_one_page_for_each_time_and_depth(tmp_path, axes, options):
    pages = np.stack([np.roll(RGB, shift, 0) for shift in range(4)])
    order = ["TZYXC".index(axis) for axis in axes.replace("S", "C")]
    values = pages.reshape(2, 2, *RGB.shape).transpose(order)
    tifffile.imwrite(path := tmp_path / "a.tif", values, metadata={"axes": axes}, **options)
    assert read_header(path).page_count == 4
    assert np.array_equal([read_image(path, page=page) for page in range(4)], pages)
    assert np.array_equal(list(read_raw_pages(path)), pages)
    with pytest.raises(CrispsegError, match="stack of 4 pages"):
        read_image(path)
    with pytest.raises(CrispsegError, match="from 0 to 3"):
        read_image(path, page=4)


@pytest.mark.parametrize("metadata", [None, {}])
def test_pages_keep_their_order_and_thumbnails_are_skipped(metadata):
    pages = [RGB, RGB[:10], RGB[::-1]]
    with tifffile.TiffWriter(stream := BytesIO()) as writer:
        for page in pages:
            writer.write(page, metadata=metadata)
        writer.write(RGB[:5, :7], metadata=metadata, subfiletype=1)
    for actual, expected in zip(read_raw_pages(stream.getvalue()), pages, strict=True):
        assert np.array_equal(actual, expected)


def test_a_stack_is_parsed_once_until_it_changes(tmp_path, monkeypatch):
    calls, check = [], tiff._check_ifd_chain
    monkeypatch.setattr(tiff, "_check_ifd_chain", lambda file: calls.append(check(file)))
    for page_count in 20, 30:
        tifffile.imwrite(
            path := tmp_path / "a.tif", np.full((page_count, 20, 20), page_count, "u1")
        )
        assert {read_image(path, page=x).max() for x in range(page_count)} == {page_count}
    assert len(calls) == 2


def test_a_model_predicts_each_page_from_its_channels(tmp_path):
    values = np.zeros((3, 5, 30, 30), np.uint16)
    for page in range(3):
        values[page, 4, : 4 + page, :10] = 900
    tifffile.imwrite(path := tmp_path / "a.tif", values, imagej=True, metadata={"axes": "TCYX"})
    model = blob_model().with_channels((1, 2, 5))
    results = list(model.predict_pages(path))
    assert [(x.summary(), *x.areas) for x in results] == [("1 blue", area) for area in (40, 50, 60)]
    assert results[2].source == ImageReference(path, 2, (1, 2, 5))
    assert np.array(results[2].cutouts()[0])[-1, 0].tolist() == [0, 0, 255, 255]
    assert model.predict(ImageReference(path, 0), channels=(5, 1)).summary() == "1 red"
    assert not model.with_channels(None).predict(ImageReference(path, 0))


@pytest.mark.parametrize(
    "options", [{}, {"imagej": True}, {"compression": "lzw", "metadata": None}]
)
def test_a_truncated_stack_is_refused(options):
    file = encode_tiff(PLANES, **options)
    with pytest.raises(CrispsegError, match="truncated"):
        list(read_raw_pages(file[: len(file) // 2]))


@pytest.mark.parametrize(
    ("size", "message"), [(20_000, "300 megapixels"), (17_000, "more than 4 GiB")]
)
def test_oversized_pages_are_refused_from_the_header(size, message):
    file = bytearray(encode_tiff(DEEP.astype("f8"), metadata=None, **BAND_OPTIONS))
    with tifffile.TiffFile(BytesIO(file)) as parsed:
        for name in "ImageWidth", "ImageLength", "RowsPerStrip":
            struct.pack_into("<I", file, parsed.pages[0].tags[name].valueoffset, size)
    with pytest.raises(CrispsegError, match=message):
        read_image(bytes(file))


@given(st.booleans(), st.lists(st.tuples(st.integers(4, 300), st.integers(0, 255)), max_size=3))
def test_a_mutated_header_is_read_or_refused(is_imagej, mutations):
    file = bytearray(encode_tiff(PLANES[:2], imagej=is_imagej, compression="zlib"))
    for offset, value in mutations:
        file[offset] = value
    with suppress(CrispsegError):
        assert read_image(bytes(file), page=0).shape == (*read_header(bytes(file)).size, 3)
