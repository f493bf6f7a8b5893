"""Recall and precision of duplicate detection, and the table of duplicate pairs."""

import io
import string
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import glyphscope
from glyphscope.duplicates import stages
from glyphscope.duplicates.detect import (
    compute_shard,
    find_duplicates,
    make_stage_inputs,
    merge_shards,
)
from glyphscope.duplicates.kernels import find_ranked_levels
from glyphscope.duplicates.records import DuplicateClusters, filter_by_context, list_duplicate_pairs
from glyphscope.utils.partitions import find_components
from in_process import compute_tables

BILINEAR = Image.Resampling.BILINEAR
AFFINE = Image.Transform.AFFINE


def draw_polylines(image_count):
    """Return `image_count` distinct synthetic glyphs, each a random polyline."""
    images = []
    for points in np.random.default_rng(0).uniform(22, 90, (image_count, 12)):
        image = Image.new("L", (112, 112))
        ImageDraw.Draw(image).line(points.tolist(), 255, 9, "curve")
        images.append(image.resize((28, 28), Image.Resampling.LANCZOS))
    return images


def compress_as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=70)
    return Image.open(file)


def load_images(images, **settings):
    return glyphscope.load([*map(np.asarray, images)], np.arange(len(images)) % 2, **settings)


TRANSFORMS = {
    "jpeg": compress_as_jpeg,
    "resized and back": lambda image: image.resize((21, 21), BILINEAR).resize((28, 28), BILINEAR),
    "downscaled": lambda image: image.resize((20, 20), BILINEAR),
    "upscaled": lambda image: image.resize((64, 64), BILINEAR),
    "shifted": lambda image: Image.fromarray(np.roll(image, (2, -1), (0, 1))),
    "subpixel shift": lambda image: image.rotate(1e-3, BILINEAR, translate=(0.5, 0.3)),
    "zoomed": lambda image: image.resize((28, 28), BILINEAR, (2.3, 2.3, 25.7, 25.7)),
    "rotated": lambda image: image.rotate(10, BILINEAR),
    "sheared": lambda image: image.transform((28, 28), AFFINE, (1, 0.25, -3.5, 0, 1, 0), BILINEAR),
    "stretched": lambda image: image.resize((28, 28), BILINEAR, (2.3, 0, 25.7, 28)),
    "nearest-neighbor rotation": lambda image: image.rotate(-8),
}


@pytest.mark.slow
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_duplicate_is_paired_with_its_source(transform):
    images = draw_polylines(300)
    glyphs = load_images(images + [*map(TRANSFORMS[transform], images[:100])])
    np.testing.assert_array_equal(glyphs.copies[:300], np.arange(300))
    assert (glyphs.copies[300:] == np.arange(100)).sum() >= 97
    np.testing.assert_array_equal(glyphs.identical, np.arange(400))
    resaved_count = (glyphs.resaved != glyphs.identical).sum()
    if transform in ("jpeg", "resized and back", "upscaled"):
        assert resaved_count >= (75 if transform == "upscaled" else 90)
    elif transform != "downscaled":  # 20 pixels retain too little detail to decide
        assert resaved_count == 0
    pairs = glyphs.copy_pairs
    assert (pairs["pattern"] - pairs["other_pattern"] == 300).all()
    assert pairs["likeness"].between(0.97, 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("size", [(28, 28), (60, 90)])
def test_duplicates_of_photographs_are_detected(size):
    rng = np.random.default_rng(1)
    images = []
    for image in draw_polylines(200):
        illumination = Image.fromarray(rng.integers(150, 220, (3, 3), np.uint8)).resize(
            size, BILINEAR
        )
        foreground = np.asarray(image.resize(size, BILINEAR)) / 255
        images.append(Image.fromarray((illumination * (1 - 0.7 * foreground)).astype(np.uint8)))
    rotated = [compress_as_jpeg(image.rotate(4, BILINEAR, fillcolor=180)) for image in images[:50]]
    clusters = load_images(images + rotated).copies
    np.testing.assert_array_equal(clusters[:200], np.arange(200))
    assert (clusters[200:] == np.arange(50)).sum() >= 45


@pytest.mark.slow
def test_repeated_duplicates_form_one_cluster_for_any_thread_count():
    rng = np.random.default_rng(2)
    images = [
        image.rotate(rng.uniform(-8, 8), BILINEAR, translate=tuple(rng.uniform(-2, 2, 2)))
        for image in draw_polylines(120)
        for _ in range(8)
    ]
    packed = load_images(images).packed
    single_threaded, multi_threaded = (find_duplicates(packed, threads) for threads in (1, 2))
    assert np.mean(single_threaded.clusters == np.arange(960) // 8 * 8) > 0.98
    np.testing.assert_equal(vars(single_threaded), vars(multi_threaded))


@pytest.mark.slow
@pytest.mark.parametrize("side", [64, 128])
@pytest.mark.parametrize("is_enlarged", [False, True])
def test_duplicates_are_detected_in_large_frames(side, is_enlarged):
    margin = (side - 28) // 2
    box = -margin, -margin, 28 + margin, 28 + margin
    images = [
        image.resize((side, side), BILINEAR) if is_enlarged else image.crop(box)
        for image in draw_polylines(120)
    ]
    shear = 1, 0.2, 0.4 - side / 10, 0, 1, 1.5
    sheared = [image.transform(image.size, AFFINE, shear, BILINEAR) for image in images[:60]]
    glyphs = load_images([*images, *sheared, *map(compress_as_jpeg, images[60:])])
    clusters = glyphs.input_copies.clusters  # `copies` would be this augmented set's families
    np.testing.assert_array_equal(clusters[:120], np.arange(120))
    assert np.mean(clusters[120:] == np.arange(120)) >= 0.95
    np.testing.assert_array_equal(glyphs.resaved[:180], np.arange(180))
    assert np.mean(glyphs.resaved[180:] == np.arange(60, 120)) >= 0.9


@pytest.mark.slow
def test_sixty_duplicates_form_one_cluster():
    rng = np.random.default_rng(5)
    images = draw_polylines(300)
    duplicates = [
        image.rotate(rng.uniform(-10, 10), BILINEAR, translate=tuple(rng.uniform(-2, 2, 2)))
        for image in images[:4]
        for _ in range(60)
    ]
    assert np.mean(load_images(images + duplicates).copies[300:] == np.arange(240) // 60) > 0.97


def render_character(character, size=28):
    image = Image.new("L", (40, 40))
    ImageDraw.Draw(image).text((20, 30), character, 255, ImageFont.load_default(size), "ms")
    return np.asarray(image)


def test_captures_of_one_typeface_are_duplicates_only_with_correlated_noise():
    renderings = np.repeat([*map(render_character, string.ascii_uppercase)], 3, axis=0)
    noise = np.random.default_rng(6).normal(0, 3, renderings.shape)
    captures = (220 - 0.7 * renderings + noise).astype(np.uint8)
    rotated = [
        Image.fromarray(capture).rotate(5, BILINEAR, fillcolor=220) for capture in captures[::3]
    ]
    glyphs = load_images([*captures, *rotated])
    np.testing.assert_array_equal(glyphs.copies[:78], np.arange(78))
    assert np.mean(glyphs.copies[78:] == np.arange(0, 78, 3)) >= 0.9


def test_one_font_at_several_sizes_is_not_resaved_and_no_class_is_one_cluster():
    labels = np.repeat(list("ABCDEGKOSXcosx2345"), 8)
    sizes = np.tile(np.arange(26, 34), 18).tolist()
    glyphs = glyphscope.load(np.array([*map(render_character, labels, sizes)]), labels)
    assert np.bincount(glyphs.find_copies().clusters).max() >= 8  # before labels are used
    assert np.bincount(glyphs.copies).max() <= 4
    np.testing.assert_array_equal(glyphs.labels[glyphs.copies], labels)
    np.testing.assert_array_equal(glyphs.resaved, np.arange(len(labels)))


def test_box_pairs_require_enough_links_between_their_pages():
    versions = [[0, 5], [1, 6], [2, 7]]
    isolated_pair = [3, 10]
    same_page = [11, 12]
    pairs = np.array([*versions, isolated_pair, same_page, [4, 15]])
    clusters = find_components(16, pairs)
    duplicates = DuplicateClusters(clusters, pairs, np.ones(len(pairs)), clusters)
    pages = np.append(np.arange(15) // 5, -1)
    filtered = filter_by_context(duplicates, np.arange(16), np.full(16, -1), [], pages)
    assert filtered.pairs.tolist() == [*versions, [4, 15]]
    assert filtered.resaved.tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 8, 9, 10, 11, 12, 13, 14, 4]


@pytest.mark.slow
def test_straight_strokes_are_not_duplicates():
    rng = np.random.default_rng(3)
    strokes = []
    for top, bottom, width in rng.uniform((30, 30, 8), (82, 82, 30), (400, 3)):
        image = Image.new("L", (112, 112))
        ImageDraw.Draw(image).line([top, -20, bottom, 132], 255, int(width))
        strokes.append(image.resize((28, 28), Image.Resampling.LANCZOS))
    glyphs = load_images(strokes + draw_polylines(400), ink="light")
    assert (glyphs.copies != glyphs.identical).sum() <= 4


@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (1, 40), (28, 28)])
@pytest.mark.parametrize("distinct_count", [1, 2, 3, 5])
def test_repeated_tiny_or_blank_images_are_clustered(shape, distinct_count):
    images = np.random.default_rng(4).integers(256, size=(distinct_count, *shape), dtype=np.uint8)
    images[0] = 0
    glyphs = glyphscope.load(np.tile(images, (400, 1, 1)), np.zeros(400 * distinct_count, int))
    np.testing.assert_array_equal(glyphs.copies, np.arange(len(glyphs)) % distinct_count)
    assert len(glyphs.copy_pairs) == len(glyphs) - distinct_count


@pytest.mark.parametrize("rank", [0, 4, 39])
def test_ranked_levels_match_sorting(rank):
    images = np.random.default_rng(0).choice(np.uint8([0, 1, 7, 200, 255]), (50, 40))
    np.testing.assert_array_equal(find_ranked_levels(images, rank), np.sort(images)[:, rank])


def detect_in_shards(packed, shard_count):
    outputs = []
    inputs = make_stage_inputs(packed, threads=1)
    for stage in stages.PAIR_STAGES + stages.FAMILY_STAGES:
        inputs = replace(inputs, arrays=stages.ConcatenatedShards(outputs.copy()))
        for _, index in stages.list_shards([stage], shard_count):
            shard = replace(inputs, shard_index=index, shard_count=shard_count)
            outputs.append(compute_shard(stage, shard))
    return merge_shards(replace(inputs, arrays=stages.ConcatenatedShards(outputs)))


@pytest.mark.parametrize(("source_count", "angles"), [(1, [0, 4]), (130, [0, 4, -4, 8, -8, 12])])
def test_shards_give_the_result_of_one_job(monkeypatch, source_count, angles):
    """Five shards exceed the chunk count of some stages, so some shards are empty."""
    monkeypatch.setattr("glyphscope.duplicates.families._AXIS_SAMPLE_SIZE", 256)
    sources = draw_polylines(source_count)
    glyphs = load_images([image.rotate(angle, BILINEAR) for image in sources for angle in angles])
    expected = glyphs.find_copies()
    if source_count > 1:
        assert len(expected.pairs) > 1000 and len(expected.families) == len(glyphs)
    np.testing.assert_equal(vars(detect_in_shards(glyphs.packed, 5)), vars(expected))


def test_duplicates_are_detected_once_on_first_use():
    images = draw_polylines(60)
    glyphs = load_images([*images, images[7].rotate(5, BILINEAR)])
    assert glyphs.find_copies.cached_result is None
    assert compute_tables(glyphs, "overview")["labels"]["cluster"].tolist() == [*range(60), 7]
    duplicates = glyphs.find_copies.cached_result
    assert duplicates.clusters[-1] == 7
    assert glyphs.find_copies() is duplicates


@pytest.mark.parametrize("seed", range(20))
def test_pair_table_covers_clusters_and_cross_part_duplicates(seed):
    rng = np.random.default_rng(seed)
    fingerprints = rng.integers(45, size=60)
    is_identical = fingerprints[:, None] == fingerprints
    pairs = rng.permutation(np.unique(is_identical.argmax(axis=1)))[:12]
    pairs = np.column_stack([pairs[:-1], pairs[1:]])[rng.random(11) < 0.7]
    adjacency = coo_array((np.ones(len(pairs)), pairs.T), shape=(60, 60)).toarray()
    is_verified = is_identical | (is_identical @ (adjacency + adjacency.T) @ is_identical > 0)
    clusters = connected_components(is_verified)[1]
    rows = np.flatnonzero(rng.random(60) < 0.8)
    parts = rng.integers(3, size=len(rows))

    duplicates = DuplicateClusters(
        clusters, pairs, np.full(len(pairs), 0.99), is_identical.argmax(axis=1)
    )
    table = list_duplicate_pairs(duplicates, fingerprints, rows, parts)
    endpoints = table[["pattern", "other_pattern"]].to_numpy()
    is_verified = is_verified[np.ix_(rows, rows)]
    assert (endpoints[:, 0] > endpoints[:, 1]).all() and np.equal(
        *clusters[rows][endpoints.T]
    ).all()
    np.testing.assert_array_equal(is_verified[tuple(endpoints.T)], table["likeness"].notna())
    has_duplicate = np.bincount(clusters[rows])[clusters[rows]] > 1
    assert set(endpoints.ravel()) == set(np.flatnonzero(has_duplicate))
    has_cross_part_duplicate = (is_verified & (parts[:, None] != parts)).any(axis=1)
    cross_part_pairs = endpoints[np.not_equal(*parts[endpoints.T]) & table["likeness"].notna()]
    assert set(cross_part_pairs.ravel()) == set(np.flatnonzero(has_cross_part_duplicate))


@pytest.mark.slow
def test_mnist_has_few_false_positives_and_high_recall(public_data):
    images = glyphscope.load(public_data / "mnist").images[:3000]
    rotated = [Image.fromarray(image).rotate(10, BILINEAR) for image in images[:500]]
    clusters = load_images([*images, *rotated]).copies
    assert (clusters[:3000] != np.arange(3000)).sum() < 15
    assert np.mean(clusters[3000:] == clusters[:500]) > 0.97
