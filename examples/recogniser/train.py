"""A recogniser as a command: it reads each image as the class whose mean image is nearest."""

import csv
import sys

import numpy as np
from PIL import Image


def read(table):
    with open(table, encoding="utf-8", newline="") as file:
        lines = list(csv.DictReader(file))
    return lines, np.array([np.ravel(Image.open(line["path"])) for line in lines], float)


(train, train_pixels), (test, test_pixels) = read(sys.argv[1]), read(sys.argv[2])
labels = np.array([line["label"] for line in train])
means = {label: train_pixels[labels == label].mean(axis=0) for label in np.unique(labels)}

with open(sys.argv[3], "w", encoding="utf-8", newline="") as file:
    output = csv.writer(file)
    output.writerow(["id", "label"])
    for line, pixels in zip(test, test_pixels, strict=True):
        nearest = min(means, key=lambda label: np.linalg.norm(means[label] - pixels))
        output.writerow([line["id"], nearest])
