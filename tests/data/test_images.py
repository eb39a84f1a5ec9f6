import os
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from secure_fcil.config import DataConfig
from secure_fcil.data.sources import load_data
from secure_fcil.errors import DataError


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("L", (4, 4))).save(path, **options)


def load(folder, **keys):
    return load_data(DataConfig(train=str(folder), **keys), seed=0)


def load_all(folder, **keys):
    return load(folder, test=str(folder), classes=["a", "b"], **keys)


def palette_image(colour):
    image = Image.new("P", (4, 4))
    image.putpalette(colour)
    return image


@pytest.mark.parametrize(
    ("name", "image", "pixel"),
    [
        ("grey.BMP", Image.new("L", (4, 4), 90), [90]),
        ("bits.png", Image.new("1", (4, 4), 1), [255]),
        ("deep.png", Image.new("I;16", (4, 4), 100 * 257), [100]),
        ("deep.tif", Image.new("I;16B", (4, 4), 100 * 257), [100]),
        ("deep.pgm", Image.new("I", (4, 4), 100 * 257), [100]),
        ("float.tiff", Image.new("F", (4, 4), 0.2), [51]),
        ("veiled.png", Image.new("RGBA", (4, 4), (255, 0, 0, 51)), [255, 204, 204]),
        ("clear.png", Image.new("LA", (4, 4), (0, 0)), [255]),
        ("palette.gif", palette_image([10, 20, 30]), [10, 20, 30]),
        ("greys.png", palette_image([7, 7, 7]), [7]),
        ("ink.tif", Image.new("CMYK", (4, 4), (255, 0, 0, 0)), [0, 255, 255]),
    ],
)
def test_every_mode_gives_the_right_pixels(tmp_path, name, image, pixel):
    save(tmp_path / "a" / name, image)
    assert load_all(tmp_path).train.stored()[0, :, 2, 2].tolist() == pixel


def test_exif_rotation_is_applied_before_the_size_is_chosen(tmp_path):
    upright = np.zeros((32, 16), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(tmp_path / "a/photo.JPG", Image.fromarray(np.rot90(upright)), exif=exif)
    np.testing.assert_allclose(load_all(tmp_path).train.stored()[0, 0], upright, atol=2)


@pytest.mark.parametrize(
    ("sizes", "keys", "shape"),
    [
        ([(6, 8), (6, 8), (30, 30)], {}, (1, 8, 6)),
        ([(4, 4), (4, 16), (30, 30)], {}, (1, 8, 8)),
        ([(448, 224)], {}, (1, 112, 224)),
        ([(448, 224)], {"image_size": 5, "channels": 3}, (3, 5, 5)),
    ],
)
def test_the_shape(tmp_path, sizes, keys, shape):
    for index, size in enumerate(sizes):
        save(tmp_path / f"a/{index}.png", Image.new("L", size))
    data = load_all(tmp_path, **keys)
    assert data.schema.shape == shape
    assert data.inferred == (() if keys else ("image size", "image channels"))


def test_many_images_keep_their_order_and_one_in_colour_makes_all_colour(tmp_path):
    for value in range(200):
        save(tmp_path / f"a/{value:03}.png", Image.new("L", (4, 4), value))
    save(tmp_path / "b/last.png", Image.new("RGB", (4, 4), (1, 2, 3)))
    assert load_all(tmp_path).train.stored()[:, :, 0, 0].tolist() == [
        *([v] * 3 for v in range(200)),
        [1, 2, 3],
    ]


def test_splits_nested_folders_and_stray_files(tmp_path):
    for name in ("Train/cafe\u0301/2020/x.png", "Train/dog/x.png", "Train/loose.png", "docs/x.png"):
        save(tmp_path / name)
    save(tmp_path / "val/caf\u00e9/x.png", Image.new("RGB", (9, 9), "white"))
    save(tmp_path / "test/unlabelled.png")
    for name in (".DS_Store", "dog/._x.png", "dog/Thumbs.db", "__MACOSX/dog/x.png", "dog/notes.txt"):
        (tmp_path / "Train" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "Train" / name).write_bytes(b"junk")
    data = load(tmp_path)
    assert data.schema.classes == ("caf\u00e9", "dog")
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1], [0])
    assert data.test.stored().tolist() == [[[[255] * 4] * 4]]
    for phrase in ("test split has no labels", "folder docs", "1 file of other types", "1 image outside"):
        assert phrase in "\n".join(data.notes)


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["bus", "car", "test tube", "train"], ("bus", "car", "test tube", "train")),
        (["seg_train/a", "seg_train/b", "seg_test/b"], ("a", "b")),
    ],
)
def test_splits_are_told_from_classes(tmp_path, folders, classes):
    for folder in folders:
        save(tmp_path / folder / "1.png")
        save(tmp_path / folder / "2.png")
    assert load(tmp_path).schema.classes == classes


def test_the_cache_is_reused_until_a_file_changes_or_it_is_damaged(tmp_path):
    save(tmp_path / "a/x.bmp")
    first = load_all(tmp_path).train.source
    inode = first.stat().st_ino
    assert load_all(tmp_path).train.source.stat().st_ino == inode
    first.write_bytes(first.read_bytes()[:-3])
    assert load_all(tmp_path).train.stored().shape == (1, 1, 4, 4)
    save(tmp_path / "a/x.bmp", Image.new("L", (4, 4), 9))
    os.utime(tmp_path / "a/x.bmp", (1, 1))
    assert load_all(tmp_path).train.stored().max() == 9


def test_an_unusable_cache_names_the_setting(tmp_path, monkeypatch):
    save(tmp_path / "a/x.png")
    monkeypatch.setenv("SECURE_FCIL_CACHE", str(tmp_path / "a/x.png"))
    with pytest.raises(DataError, match="Set SECURE_FCIL_CACHE"):
        load_all(tmp_path)


@pytest.mark.parametrize("kept", [0, 20, 100])
def test_a_corrupt_image_is_named(tmp_path, kept):
    path = tmp_path / "a/cut.png"
    save(path, Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 20), dtype=np.uint8)))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=r"cut\.png cannot be read as an image"):
        load_all(tmp_path, image_size=4, channels=1)


@pytest.mark.parametrize("side", [8001, 100_000])
def test_too_many_pixels_are_refused_from_the_header_alone(tmp_path, side):
    path = tmp_path / "a/huge.png"
    save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(DataError, match=r"huge\.png has more than 64,000,000 pixels"):
        load_all(tmp_path)


def test_a_float_image_of_unknown_range_is_refused(tmp_path):
    save(tmp_path / "a/x.tif", Image.new("F", (4, 4), 300))
    with pytest.raises(DataError, match="not from 0 to 1"):
        load_all(tmp_path)


def test_a_link_that_loops_is_refused(tmp_path):
    save(tmp_path / "a/x.png")
    (tmp_path / "a/again").symlink_to(tmp_path)
    with pytest.raises(DataError, match="Remove the link"):
        load_all(tmp_path)


def test_equal_relative_paths_in_two_places_do_not_share_a_cache_entry(tmp_path, monkeypatch):
    for value in (1, 2):
        path = tmp_path / f"site{value}/scans/a/x.bmp"
        save(path, Image.new("L", (4, 4), value))
        os.utime(path, (1, 1))
        monkeypatch.chdir(tmp_path / f"site{value}")
        assert load_all("scans").train.stored().max() == value
