"""Folders: what their files are, and image sets with a subfolder for each class."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from secure_fcil.data.parts import (
    SPLIT_WORDS,
    EncodedImages,
    Part,
    Source,
    UnlabelledError,
    counted,
    reading,
    split_named,
)
from secure_fcil.errors import DataError

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".avif"),
)
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}

# A file's path below a folder, as its components.
Relative = tuple[str, ...]


def visible_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Relative]:
    """The files at any depth, sorted, without hidden ones and those that operating systems leave behind."""
    if (real := folder.resolve()) in above:
        raise DataError(f"{folder} is a link to a folder that contains it. Remove the link.")
    with reading(folder, "a folder"), os.scandir(folder) as scan:
        entries = sorted((entry.name, entry.is_dir()) for entry in scan)
    for name, is_folder in entries:
        if name.startswith(".") or name.lower() in _SYSTEM_NAMES:
            continue
        if is_folder:
            yield from ((name, *rest) for rest in visible_files(folder / name, (*above, real)))
        else:
            yield (name,)


def is_image(file: Relative) -> bool:
    return file[-1].lower().endswith(IMAGE_SUFFIXES)


def image_folder(root: Path, files: list[Relative]) -> Source:
    """A folder of class folders, or of train, validation and test folders that hold class folders."""
    tops = sorted({file[0] for file in files if len(file) > 1 and is_image(file)})
    splits = {split: top for top in reversed(tops) if (split := split_named(top))}
    unused = sorted(set(tops) - set(splits.values()))
    # Among many other folders, "train" and "test tube" are classes, as in CIFAR-100 and ImageNet.
    plainly_split = sum(top.lower() in SPLIT_WORDS for top in tops) > 1
    if "train" not in splits or not (plainly_split or len(unused) < len(splits)):
        return {"train": partial(_read_classes, root, files, [])}
    skipped = [f"{root}: skipped the folder {top}, which is beside the splits" for top in unused]
    return {
        split: partial(
            _read_classes,
            root / top,
            [file[1:] for file in files if file[0] == top],
            skipped if split == "train" else [],
        )
        for split, top in splits.items()
    }


def _read_classes(folder: Path, files: list[Relative], skipped: list[str]) -> Part:
    images = [file for file in files if is_image(file)]
    labelled = [file for file in images if len(file) > 1]
    if not labelled:
        raise UnlabelledError(
            f"{folder} has no images in subfolders. Put each image in a subfolder named after its class."
        )
    notes = list(skipped)
    if others := [file for file in files if not is_image(file)]:
        example = "/".join(others[0])
        notes.append(f"{folder}: skipped {counted(len(others), 'file')} of other types, such as {example}")
    if loose := len(images) - len(labelled):
        notes.append(f"{folder}: skipped {counted(loose, 'image')} outside the class folders")
    paths = [f"{folder}/{'/'.join(file)}" for file in labelled]
    inputs = EncodedImages(lambda: zip(paths, paths, strict=True), len(paths), paths)
    return Part(str(folder), inputs, [file[0] for file in labelled], tuple(notes))
