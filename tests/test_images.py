import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from cite.errors import PhotoError
from cite.images import photo_size, photos_in, read_photo

UNDO = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.fixture
def clean():
    y, x = np.indices((48, 64))
    return Image.fromarray(np.stack([4 * x, 5 * y, 250 - 2 * (x + y)], axis=2).astype(np.uint8))


def distance(first, second):
    assert first.mode == "RGB" and first.size == second.size
    return np.abs(np.asarray(first, float) - np.asarray(second.convert("RGB"), float)).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic"])
@pytest.mark.parametrize("orientation", UNDO)
def test_any_orientation_is_read_upright(clean, tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"photo.{suffix}"
    clean.transpose(UNDO[orientation]).save(
        path, exif=exif.tobytes(), quality=95
    ) if suffix != "tif" else clean.transpose(UNDO[orientation]).save(path, exif=exif)
    assert distance(read_photo(path), clean) < 3
    assert photo_size(path) == clean.size


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("CMYK", "jpg"),
        ("CMYK", "tif"),
        ("RGBA", "png"),
        ("YCbCr", "jpg"),
        ("RGB", "bmp"),
        ("RGB", "avif"),
    ],
)
def test_colour_modes(clean, tmp_path, mode, suffix):
    clean.convert(mode).save(tmp_path / f"photo.{suffix}")
    assert distance(read_photo(tmp_path / f"photo.{suffix}"), clean) < 3


def test_palette_and_lab(clean, tmp_path):
    clean.quantize().save(tmp_path / "palette.png")
    assert distance(read_photo(tmp_path / "palette.png"), clean) < 5
    ImageCms.profileToProfile(
        clean, ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB"), outputMode="LAB"
    ).save(tmp_path / "lab.tif")
    assert distance(read_photo(tmp_path / "lab.tif"), clean) < 3


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [
        ("uint16", 65535, "png"),
        ("uint16", 65535, "tif"),
        ("uint16", 4095, "tif"),
        ("float32", 1, "tif"),
        ("int32", 65535, "tif"),
    ],
)
def test_deep_grey_is_scaled_not_clipped(clean, tmp_path, dtype, white, suffix):
    grey = ImageOps.grayscale(clean)
    Image.fromarray((np.asarray(grey, float) / 255 * white).astype(dtype)).save(
        tmp_path / f"deep.{suffix}"
    )
    assert distance(read_photo(tmp_path / f"deep.{suffix}"), grey) < 1


def test_transparent_pixels_are_white():
    assert read_photo(Image.new("RGBA", (4, 4), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


def test_arrays(clean):
    array = np.asarray(clean)
    for same in (
        array,
        array / 255,
        array.astype(np.int64),
        array.astype(np.float32),
        array.astype(np.uint16) * 257,
    ):
        assert distance(read_photo(same), clean) == 0
    for wrong in (array.transpose(2, 0, 1), array[:0], array - 128.0, array * np.nan):
        with pytest.raises(PhotoError):
            read_photo(wrong)


def test_a_callers_image_stays_open(clean, tmp_path):
    clean.save(tmp_path / "photo.png")
    with Image.open(tmp_path / "photo.png") as image:
        assert read_photo(image).tobytes() == read_photo(image).tobytes() == clean.tobytes()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "heic"])
def test_a_cut_off_file_is_named(clean, tmp_path, suffix):
    path = tmp_path / f"cut.{suffix}"
    clean.resize((400, 300)).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(PhotoError, match=f"cut.{suffix} cannot be read"):
        read_photo(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 60_000])
def test_an_absurd_size_is_refused_from_the_header(tmp_path, side):
    (tmp_path / "huge.ppm").write_bytes(f"P6 {side} {side} 255 ".encode() + bytes(100))
    with pytest.raises(PhotoError, match="more than 250,000,000 pixels"):
        read_photo(tmp_path / "huge.ppm")


def test_a_camera_tag_of_the_wrong_type_does_no_harm(clean, tmp_path):
    orientation, resolution_as_text = (
        struct.pack("<HHII", 0x0112, 3, 1, 6),
        struct.pack("<HHI4s", 0x011A, 2, 3, b"72"),
    )
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    clean.transpose(UNDO[6]).save(tmp_path / "photo.png", exif=exif)
    assert distance(read_photo(tmp_path / "photo.png"), clean) == 0


def test_linked_folders_are_read_once(tmp_path):
    folder = tmp_path / "photos"
    for name in ("photos/own/a.jpg", "elsewhere/b.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    links = {
        "linked": "../elsewhere",
        "linked/back": "../photos",
        "alias": "own",
        "self.jpg": "self.jpg",
    }
    for name, target in links.items():
        (folder / name).symlink_to(target)
    assert photos_in(folder) == [folder / "linked/b.jpg", folder / "own/a.jpg"]


def test_what_is_no_photo_is_called_what_it_is(clean, tmp_path, monkeypatch):
    clean.save(tmp_path / "phone.heic")
    clean.save(tmp_path / "a.bmp")
    (tmp_path / "folder.jpg").mkdir()
    for name in ("clip.MOV", "notes.jpg"):
        (tmp_path / name).write_text("something else")
    monkeypatch.delitem(Image.OPEN, "HEIF")  # as without the extra
    assert read_photo(tmp_path / "a.bmp").size == clean.size
    for name, message in {
        "folder.jpg": "is a folder",
        "clip.MOV": "is a video",
        "notes.jpg": "no JPEG, PNG",
        "phone.heic": r'pip install ".\[heic\]"',
    }.items():
        with pytest.raises(PhotoError, match=message):
            read_photo(tmp_path / name)
