"""Deals scikit-learn's digits to three sites as image folders, in the working directory.

Each site gets `data/`, and in `later/` the two classes that arrive months afterwards.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SITES = ["north", "south", "east"]

digits = load_digits()
for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
    # Each site lacks some classes altogether.
    site = SITES[(label + number % 2) % 3]
    folder = Path(site, "later" if label >= 8 else "data", NAMES[label])
    if number < 20:
        folder = Path("unlabelled")
    elif number < 100 and label < 8:
        folder = Path("hub", "sample", NAMES[label])
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(folder / f"{number:04}-{NAMES[label]}.png")
