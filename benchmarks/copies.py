"""Recall of planted duplicates in real sets, compared with Datalab on raw pixels."""

import contextlib
import io
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import glyphscope
from benchmarks import sets
from benchmarks.row import BenchmarkContext, Row

_IMAGE_COUNT = 3000
_COPIES_PER_TRANSFORM = 200
_SEED = 13
_FRAMED_COUNT = 1050
_FRAMED_COPY_COUNT = 350
_PRINTED_SETS = "notMNIST", "Meter digits"
_BILINEAR = Image.Resampling.BILINEAR
_OPTIONAL_SETS = {  # skipped if absent from the data directory
    "KMNIST": "more/kmnist",
    "Omniglot": "more/omniglot-small2.zip",
    "Hijja": "more/hijja-12000.npz",
    "USPS": "more/usps-zip.train.gz",
    "Meter digits": "more/meter-digits.zip",
}
Transform = Callable[[Image.Image, np.random.Generator], Image.Image]


def _warp_image(
    image: Image.Image, angle: float = 0, zoom: float = 1, shift: complex = 0, shear: float = 0
) -> Image.Image:
    """Warp `image` about its centre, and fill uncovered pixels with the median border value."""
    pixels = np.asarray(image)
    centre = complex(*image.size) / 2
    background_level = int(np.median(np.concatenate([*pixels[[0, -1]], *pixels.T[[0, -1]]])))
    x_axis = np.exp(1j * np.radians(angle)) / zoom
    y_axis = x_axis * (1j + np.tan(np.radians(shear)))
    origin = centre - x_axis * centre.real - y_axis * centre.imag + shift
    warp = x_axis.real, y_axis.real, origin.real, x_axis.imag, y_axis.imag, origin.imag
    return image.transform(
        image.size, Image.Transform.AFFINE, warp, _BILINEAR, fillcolor=background_level
    )


def _compress_as_jpeg(image: Image.Image, _: np.random.Generator) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file)


def _resize_and_restore(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    width, height = np.rint(rng.choice([0.75, 1.5]) * np.array(image.size)).astype(int)
    return image.resize((width, height), _BILINEAR).resize(image.size, _BILINEAR)


_INTEGER_SHIFTS = [1, -1, 1j, -1j, 1 + 1j, -1 - 1j, 2, -2j]
TRANSFORMS: dict[str, Transform] = {
    "JPEG": _compress_as_jpeg,
    "resized": _resize_and_restore,
    "shifted": lambda image, rng: _warp_image(image, shift=rng.choice(_INTEGER_SHIFTS)),
    "part pixel": lambda image, rng: _warp_image(image, shift=complex(*rng.uniform(-1, 1, 2))),
    "zoomed": lambda image, rng: _warp_image(image, zoom=rng.choice([0.8, 1.2])),
    "turned": lambda image, rng: _warp_image(image, angle=rng.choice([-10, -5, 5, 10])),
    "sheared": lambda image, rng: _warp_image(image, shear=rng.choice([-15, -8, 8, 15])),
}


def make_duplicates(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one duplicate of each of `images`, cycling through `TRANSFORMS`."""
    transforms = list(TRANSFORMS.values())
    duplicates = np.empty_like(images)
    for index, image in enumerate(images):
        duplicates[index] = transforms[index % len(transforms)](Image.fromarray(image), rng)
    return duplicates


def _load_real_sets(data_directory: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for name in "MNIST", "notMNIST":
        yield name, *sets.load_real_dataset(data_directory, name)
    for name, file in _OPTIONAL_SETS.items():
        if (data_directory / file).exists():
            glyphs = glyphscope.load(
                data_directory / file, "{label}/{label}/*" if name == "Omniglot" else None
            )
            images = np.array(glyphs.images)
            if file.endswith(".zip"):  # `load` has cropped these or corrected their illumination
                archive = zipfile.ZipFile(data_directory / file)
                members = {Path(member).name: member for member in archive.namelist()}
                files = (archive.open(members[Path(image_id).name]) for image_id in glyphs.ids)
                images = np.array([Image.open(member).convert("L") for member in files])
            yield name, images, glyphs.label_codes


def _find_datalab_duplicates(images: np.ndarray) -> list[np.ndarray]:
    from cleanlab import Datalab

    lab = Datalab({"row": np.arange(len(images))})
    with contextlib.redirect_stdout(io.StringIO()):
        pixels = images.reshape(len(images), -1).astype(np.float32) / 255
        lab.find_issues(features=pixels, issue_types={"near_duplicate": {}})
    return list(lab.get_issues("near_duplicate")["near_duplicate_sets"])


def _format_recalls(is_detected: np.ndarray, flagged_fraction: float) -> str:
    recalls = is_detected.reshape(-1, len(TRANSFORMS)).mean(axis=0)
    return (
        f"{', '.join(f'{100 * recall:.1f}' for recall in recalls)}%; {flagged_fraction:.2%} flagged"
    )


def _compute_strict_errors(
    images: np.ndarray, labels: np.ndarray, true_clusters: np.ndarray
) -> list[float]:
    """Return the 1-NN error with the detected duplicates excluded, and with the true ones."""
    glyphs = glyphscope.load(images, labels)
    return [
        float(glyphscope.neighbors(glyphs.bits, labels, 1, groups=excluded_groups).error.mean())
        for excluded_groups in (glyphs.copies, true_clusters)
    ]


def _measure_recall(
    name: str, images: np.ndarray, labels: np.ndarray, threads: int
) -> Iterator[Row]:
    rng = np.random.default_rng(_SEED)
    unique_indices = np.unique(images.reshape(len(images), -1), axis=0, return_index=True)[1]
    sample_indices = rng.permutation(unique_indices)[:_IMAGE_COUNT]
    images = images[sample_indices]
    labels = labels[sample_indices]
    image_count = len(sample_indices)
    planted_count = len(TRANSFORMS) * min(_COPIES_PER_TRANSFORM, image_count // len(TRANSFORMS))
    all_images = np.concatenate([images, make_duplicates(images[:planted_count], rng)])
    clusters = glyphscope.load(
        all_images, np.zeros(len(all_images)), threads=threads
    ).input_copies.clusters
    is_detected = clusters[image_count:] == clusters[:planted_count]
    flagged_fraction = np.mean(clusters[:image_count] != np.arange(image_count))
    datalab_sets = _find_datalab_duplicates(all_images)
    is_datalab_match = np.array(
        [index in datalab_sets[image_count + index] for index in range(planted_count)]
    )
    datalab_flagged = np.mean([np.any(datalab_sets[row] < row) for row in range(image_count)])
    yield Row(
        f"Copies, {name}: {', '.join(TRANSFORMS)}",
        _format_recalls(is_detected, flagged_fraction),
        f"Datalab {_format_recalls(is_datalab_match, datalab_flagged)}",
        f"largest cluster {np.bincount(clusters[:image_count]).max()}",
    )
    images = images[: image_count // 2]
    labels = labels[: image_count // 2]
    baseline_error = _compute_strict_errors(images, labels, np.arange(len(images)))[0]
    for copy_count in 1, 4:
        sources = np.repeat(np.arange(len(images)), copy_count)
        augmented_images = np.concatenate([images, make_duplicates(images[sources], rng)])
        sources = np.append(np.arange(len(images)), sources)
        error, oracle_error = _compute_strict_errors(augmented_images, labels[sources], sources)
        yield Row(
            f"Strict error, {name}, each image with {copy_count} more",
            f"{error:.1%}",
            result=f"{error / baseline_error - 1:+.0%} from {baseline_error:.1%}; "
            f"{oracle_error:.1%} by the true copies",
        )


def _make_frames(images: np.ndarray, side: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the square `images` padded to `side` pixels, if they are smaller, and resized to it."""
    if (margin := side - images.shape[1]) > 0:
        widths = [(0, 0), *[(margin // 2, margin - margin // 2)] * 2]
        yield "padded", np.pad(images, widths, constant_values=np.median(images[:, 0]))
    resized = [Image.fromarray(image).resize((side, side), _BILINEAR) for image in images]
    yield "resized", np.array(resized)


def _measure_frame_sizes(name: str, images: np.ndarray, threads: int) -> Iterator[Row]:
    rng = np.random.default_rng(_SEED)
    images = images[rng.permutation(len(images))[:_FRAMED_COUNT]]
    for side in 64, 128:
        for method, framed in _make_frames(images, side):
            all_images = np.concatenate([framed, make_duplicates(framed[:_FRAMED_COPY_COUNT], rng)])
            glyphs = glyphscope.load(all_images, np.zeros(len(all_images)), threads=threads)
            original_clusters, planted_clusters = np.split(
                glyphs.input_copies.clusters, [len(framed)]
            )
            flagged_fraction = float(
                np.mean(original_clusters != np.arange(len(original_clusters)))
            )
            recall = _format_recalls(
                planted_clusters == original_clusters[: len(planted_clusters)], flagged_fraction
            )
            yield Row(f"Copies, {name}, {method} to {side} pixels", recall)


def run(bench: BenchmarkContext) -> Iterator[Row]:
    for name, images, labels in _load_real_sets(bench.data_directory):
        yield from _measure_recall(name, images, labels, bench.threads)
        if name not in _PRINTED_SETS:
            yield from _measure_frame_sizes(name, images, bench.threads)
