"""The claims of Uchida et al."""

from math import inf

from glyphscope.papers import PAPER_SIZE
from glyphscope.papers.claim_declaration import (
    AnalysedDataset,
    Claim,
    check_real_data,
    make_size_requirement,
)
from glyphscope.papers.first_paper_values import (
    PAPER_INCORRECT_DISTANCES,
    PAPER_MIN_OUTLIER_FRACTION,
    PAPER_PATTERN_SIZE,
)

_NIST_COMMAND = "snakemake --cores 16 --configfile config/nist.yaml"
_MIN_IMAGE_COUNT = round(PAPER_SIZE / 2.5)  # limits the extrapolation (heuristic)
_THREE_SIZES = "errors at three sizes from about 800 prototypes up"
_TWO_FRACTIONS = "two fractions with five prototypes a class"


def _check_digits(dataset: AnalysedDataset) -> str | None:
    is_other_script = dataset.preset in ("fashion-mnist", "kmnist")
    if is_other_script or dataset.glyphs.classes != list("0123456789"):
        return "is not a set of the ten digits"
    return None


def _check_normalisation(dataset: AnalysedDataset) -> str | None:
    """Require the paper's normalisation, since absolute distances and errors depend on it."""
    glyphs = dataset.glyphs
    if (glyphs.size, glyphs.recipe.fit) != (PAPER_PATTERN_SIZE, "stretch"):
        return (
            f"is normalised with size: {glyphs.size} and fit: {glyphs.recipe.fit}, and the "
            f"paper's values need size: {PAPER_PATTERN_SIZE} and fit: stretch"
        )
    return None


_PAPER_FORMAT = (check_real_data, _check_digits, _check_normalisation)

FIRST_PAPER_CLAIMS = [
    Claim(
        id="tenfold_error_ratio",
        text="Ten times the data leaves 40% of the error",
        paper_value="0.40",
        measure="the share that the log-log fit leaves, fitted from about 800 prototypes up",
        source="error_law/left_by_ten_times",
        unit="percent",
        evidence="error_curve",
        accepted_range=(0.35, 0.45),
        estimate_needs=_THREE_SIZES,
        requirements=(check_real_data,),
    ),
    Claim(
        id="error_at_paper_size",
        text="The error is 0.54% at 832,612 digits",
        paper_value="0.0054",
        measure="the same law at that size",
        source="error_law/error_at_paper_size",
        unit="percent",
        evidence="error_curve",
        accepted_range=(0.0043, 0.0065),
        estimate_needs=_THREE_SIZES,
        requirements=(
            check_real_data,
            _check_digits,
            make_size_requirement(_MIN_IMAGE_COUNT),
            _check_normalisation,
        ),
        command=_NIST_COMMAND,
    ),
    Claim(
        id="correct_distance",
        text="The correct distance is near 100",
        paper_value="100",
        measure="its mean at fraction 1",
        source="distances/correct",
        evidence="distances",
        accepted_range=(80, 120),
        estimate_needs="a neighbour of each kind",
        requirements=_PAPER_FORMAT,
    ),
    Claim(
        id="incorrect_distance",
        text="The incorrect distance is 150 to 200",
        paper_value="150 to 200",
        measure="its mean at fraction 1",
        source="distances/incorrect",
        evidence="distances",
        accepted_range=PAPER_INCORRECT_DISTANCES,
        estimate_needs="a neighbour of each kind",
        requirements=_PAPER_FORMAT,
    ),
    Claim(
        id="correct_distance_shrinks_more",
        text="The correct distance shrinks more than the incorrect",
        paper_value="yes",
        measure="the fall of its mean less that of the incorrect, in pixels",
        source="distances/extra_shrinking",
        evidence="distances",
        accepted_range=(0, inf),
        estimate_needs=_TWO_FRACTIONS,
    ),
    Claim(
        id="unstable_near_diagonal",
        text="Unstable patterns stay near the diagonal",
        paper_value="yes",
        measure="their mean distance from it over the other patterns', at the worst fraction",
        source="distances/unstable_gap",
        evidence="distances",
        # Crossing the diagonal selects small margins, so the ratio is below 1 on most data. Below
        # 0.5, unstable patterns are nearer to the diagonal than to the other patterns.
        accepted_range=(-inf, 0.5),
        estimate_needs=f"{_TWO_FRACTIONS}, and both stable and unstable patterns",
    ),
    Claim(
        id="incorrect_class_oscillates",
        text="The incorrect class can oscillate",
        paper_value="yes",
        measure="the share whose nearest other class leaves and returns",
        source="distances/oscillating",
        unit="percent",
        evidence="neighbours",
        accepted_range=(0.01, inf),  # no sample can refute a bound of 0; 1% is our choice
        estimate_needs="three classes, and three fractions with five prototypes a class",
    ),
    Claim(
        id="outliers_fall",
        text="Outliers fall with data",
        paper_value="yes",
        measure="outliers at fraction 1 over those at the smallest",
        source="outliers/left",
        unit="percent",
        evidence="outlier_counts",
        accepted_range=(-inf, 1),
        estimate_needs=f"{_TWO_FRACTIONS}, and outliers at the smaller",
    ),
    Claim(
        id="outliers_remain",
        text="Outliers do not vanish with all prototypes",
        paper_value="at least 200 of 832,612",
        measure="the share of patterns that are outliers at fraction 1",
        source="outliers/share_of_patterns",
        unit="percent",
        evidence="outlier_counts",
        accepted_range=(round(PAPER_MIN_OUTLIER_FRACTION, 5), inf),
        estimate_needs="neighbour lists",
    ),
    Claim(
        id="outlier_fraction_of_errors",
        text="About half of the 1-NN errors are still outliers at k = 7",
        paper_value="0.5",
        measure="outliers at k = 7 over those at k = 1",
        source="outliers/share_at_7",
        unit="percent",
        evidence="outlier_counts",
        accepted_range=(0.4, 0.6),
        estimate_needs="a setting k of 7 or more, and 1-NN errors",
        requirements=(check_real_data,),
    ),
    Claim(
        id="inpainting_improves",
        text="In-painting improves with data",
        paper_value="yes",
        measure="the fall in wrong pixels from the smallest fraction to 1",
        source="inpainting/gain",
        unit="points",
        evidence="inpainting_scores",
        accepted_range=(0, inf),
        estimate_needs=_TWO_FRACTIONS,
    ),
]
