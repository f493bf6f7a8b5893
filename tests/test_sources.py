"""Inference of groups from pages and from augmented versions of one image."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import csr_array
from scipy.spatial.distance import pdist, squareform

import glyphscope
from benchmarks.families import warp_elastic
from glyphscope.duplicates.families import cluster_by_average_linkage

SOURCE_COUNT = 60
UUID = "0f8fad5b-d9cb-469f-a165-70867728950"


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_versions(directory, grey, make_name):
    """Write three versions of each digit, and return each file's source."""
    sources = {}
    for source, version in np.ndindex(SOURCE_COUNT, 3):
        split = "test" if (source + version) % 4 == 0 else "train"
        name = f"{split}/{grey[1][source]}/{make_name(source, version, grey[1][source])}.png"
        save_image(directory / name, np.roll(grey[0][source], version, axis=1))
        sources[name] = source
    return pd.Series(sources)


def write_page(path, images, labels):
    save_image(path.with_suffix(".png"), np.hstack(images))
    width = 1 / len(labels)
    lines = [
        f"{label} {(index + 0.5) * width} 0.5 {width} 1\n" for index, label in enumerate(labels)
    ]
    path.with_suffix(".txt").write_text("".join(lines))


def assert_same_partition(actual, expected):
    assert (
        pd.factorize(np.asarray(actual))[0].tolist()
        == pd.factorize(np.asarray(expected))[0].tolist()
    )


@pytest.mark.parametrize(
    "make_name",
    [
        lambda source, version, _: f"scan{source}_png.rf.{source * 3 + version:032x}",
        lambda source, version, _: f"scan_{source}_aug_{version}" if version else f"scan_{source}",
        lambda source, version, _: f"aug_{version}_scan{source}" if version else f"scan{source}",
        lambda source, version, _: f"{source}{['', '_rot15', '-Flipped_noise'][version]}",
        lambda source, version, label: f"{label}_original_{source}.png_{UUID}{version}",
        lambda source, version, _: f"aug_{source}_{(source + 1) * (version + 1) * 7919}",
        lambda source, version, _: f"scan_{source}_{version}" if version else f"scan_{source}",
        lambda source, version, _: f"scan{source} ({version})" if version else f"scan{source}",
    ],
    ids=["Roboflow", "suffix", "prefix", "transforms", "Augmentor", "Keras", "numbered", "Windows"],
)
def test_versions_are_grouped_by_name(mnist_arrays, tmp_path, make_name):
    sources = write_versions(tmp_path, mnist_arrays, make_name)
    glyphs = glyphscope.load(tmp_path)
    assert_same_partition(glyphs.groups, sources[glyphs.ids])
    assert glyphscope.load(tmp_path, infer_groups=False).groups is None


@pytest.mark.parametrize(
    "make_name",
    [
        lambda row, label: f"{label}/{label}_{row}",
        lambda row, label: f"{label}/img ({row})",
        lambda row, label: f"{label}/aug_0_{row}",
        lambda row, label: f"{label}/batch{row % 7}_{row}",
        lambda row, label: f"{label}/original_{row}",
    ],
    ids=["class", "renamed", "one prefix", "batches", "prefix only"],
)
def test_counters_are_not_versions(mnist_arrays, tmp_path, make_name):
    for row in range(200):
        save_image(tmp_path / f"{make_name(row, mnist_arrays[1][row])}.png", mnist_arrays[0][row])
    assert glyphscope.load(tmp_path).groups is None


@pytest.mark.slow
def test_pages_and_their_unnamed_versions_are_groups(mnist_arrays, tmp_path):
    for page in range(20):
        rows = slice(page % 15 * 8, page % 15 * 8 + 8)
        write_page(
            tmp_path / f"p{page}", mnist_arrays[0][rows] // (1 + page // 15), mnist_arrays[1][rows]
        )
    audit = glyphscope.audit(glyphscope.load(tmp_path), analyses=[])
    labels = audit.tables["labels"]
    assert labels["group"].tolist() == [f"p{row // 8 % 15}.png" for row in range(160)]
    assert set(labels["inferred_from"][:120]) == {"the pages"}
    assert set(labels["inferred_from"][120:]) == {"pages with the same boxes and labels"}
    assert "--no-inferred-groups" in str(audit.findings)


@pytest.mark.parametrize("layout", ["two pages", "a page for each class"])
def test_pages_are_not_groups_if_too_few_or_aligned_with_classes(mnist_arrays, tmp_path, layout):
    images, labels = (values[:120] for values in mnist_arrays)
    pages = np.arange(120) % 2 if layout == "two pages" else labels
    for page in np.unique(pages):
        write_page(tmp_path / f"p{page}", images[pages == page], labels[pages == page])
    assert glyphscope.load(tmp_path).groups is None


def test_inferred_sources_merge_with_explicit_groups(mnist_arrays, tmp_path):
    sources = write_versions(
        tmp_path / "data", mnist_arrays, lambda source, version, _: f"s{source}_aug{version}"
    )
    originals = sources[~sources.index.str.endswith("aug2.png")]
    writers = pd.DataFrame(
        {"file": originals.index, "writer": [f"w{source % 6}" for source in originals]}
    )
    writers.to_csv(tmp_path / "writers.csv", index=False)
    glyphs = glyphscope.load(tmp_path / "data", groups=tmp_path / "writers.csv")
    assert glyphs.groups.tolist() == [f"w{source % 6}" for source in sources[glyphs.ids]]


@pytest.mark.slow
def test_unnamed_versions_are_held_out_as_families(mnist_arrays):
    rng = np.random.default_rng(0)
    sources = np.repeat(np.arange(150), 6)
    images = np.array([warp_elastic(image, rng) for image in mnist_arrays[0][sources]])
    labels = mnist_arrays[1][sources]
    analyses = ["recognisers", "duplicates", "suspects"]
    audit = glyphscope.audit(glyphscope.load(images, labels), analyses=analyses)
    oracle = glyphscope.audit(glyphscope.load(images, labels, sources), analyses=["recognisers"])
    row, expected = (
        result.tables["recognisers"].query("recogniser == 'shape'").iloc[0]
        for result in (audit, oracle)
    )
    assert 1 / 1.7 < row["error"] / expected["error"] < 1.7
    assert row["seen_error"] < row["error"] / 4
    assert "(1) The set looks augmented" in repr(audit) and "is sound" not in repr(audit)


@pytest.mark.slow
def test_independent_images_form_no_families(mnist_glyphs, public_data):
    """Baybayin's writers repeat each character closely, so it has candidate families."""
    glyphs = glyphscope.load(public_data / "faults/baybayin.zip")
    assert len(glyphs.find_copies().families) == len(glyphs)
    assert glyphs.families is None and mnist_glyphs.families is None


@pytest.mark.parametrize("seed", range(3))
def test_sparse_average_linkage_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    distances = np.minimum(pdist(rng.random((150, 2))), 0.3)
    expected = fcluster(linkage(distances, "average"), 0.2, "distance")
    similarity = csr_array(squareform(0.3 - distances).astype(np.float32))
    assert_same_partition(cluster_by_average_linkage(similarity, 0.1), expected)


@pytest.mark.slow
@pytest.mark.parametrize("image_count", [220, 300, 350, 500])
def test_small_unaugmented_datasets_form_no_families(mnist_arrays, image_count):
    """Excluding one writing style from a small class raises the error too."""
    for start in range(0, 1500, 500):
        rows = slice(start, start + image_count)
        images = np.pad(mnist_arrays[0][rows], [(0, 0), (2, 2), (2, 2)])
        assert glyphscope.load(images, mnist_arrays[1][rows]).families is None
