"""Make sets and run sections through the public calls, without a study."""

import math

import numpy as np

import glyphscope


def load_from_bits(bits, labels, groups=None):
    """Return a data set that packs to exactly `bits`."""
    side = math.isqrt(8 * bits.shape[1])
    images = 255 * np.unpackbits(bits, axis=1).reshape(-1, side, side)
    glyphs = glyphscope.load(images, labels, groups, fit="frame", ink="light", size=side)
    np.testing.assert_array_equal(glyphs.bits, bits)
    return glyphs


def compute_tables(glyphs, *sections, **settings):
    return glyphscope.audit(glyphs, analyses=list(sections), **settings).tables
