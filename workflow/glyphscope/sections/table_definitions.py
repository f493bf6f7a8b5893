"""The title, headers, definitions and number formats of each built-in table that the page shows."""

from collections.abc import Callable
from functools import partial
from typing import Any

from glyphscope.papers.display_names import get_classifier_legend_label
from glyphscope.report.formatting import (
    format_number,
    format_p_value,
    format_percent,
    format_percentage_points,
    format_signed_percent,
)
from glyphscope.report.table_display import Column, TableDefinition, format_cell

_LAW_NAMES = {
    "power": "power law, all sizes",
    "floor": "power law with a floor, all sizes",
    "power_at_paper_sizes": "power law, the paper's sizes",
}


def _define_column(
    keys: str, header: str, definition: str, formatter: Callable[[Any], str] = format_cell
) -> Column:
    """Return a column whose `keys` are separated by spaces."""
    return Column(tuple(keys.split()), header, definition, formatter)


_define_percent = partial(_define_column, formatter=format_percent)

_RECOGNISER = _define_column("recogniser", "Recogniser", "the model whose error is measured.")
_CLASSIFIER = _define_column(
    "classifier", "Classifier", "the model that is tested.", get_classifier_legend_label
)
_FRACTION = _define_column(
    "fraction", "Fraction", "the share of the set that serves as prototypes.", "{:g}".format
)
_FACTOR = _define_column("factor", "Data", "the size relative to the current set.", "{:g}×".format)
_FORECAST_COLUMNS = (
    _define_column("images", "Images", "the size of the set that the forecast is for."),
    _define_column(
        "prototypes", "Prototypes", "the size of the set that the forecast is for.", format_number
    ),
    _define_percent("low high", "Forecast range", "the 90% interval of the error at that size."),
    _define_percent("error", "Central estimate", "a rough value of that error; use the range."),
    _define_column(
        "groups", "Groups", "the writers or other groups that a set of that size would have."
    ),
    _define_percent("power", "Power law alone", "the forecast if the error falls towards 0."),
    _define_percent(
        "floor", "With a floor", "the forecast if part of the error remains at any size."
    ),
)
_FORECAST = TableDefinition("Error forecast", (_RECOGNISER, _FACTOR, *_FORECAST_COLUMNS))
_BACKTEST = TableDefinition(
    "Back-test of the forecast",
    (
        _RECOGNISER,
        _define_column(
            "fitted_up_to", "Fitted up to", "the largest size that the fit used.", format_number
        ),
        *_FORECAST_COLUMNS,
        _define_percent("measured", "Measured error", "the actual error at that size."),
        _define_column(
            "miss",
            "Relative deviation",
            "the central estimate divided by the measured error, minus 1.",
            format_signed_percent,
        ),
    ),
)

_AUDIT_TABLES = {
    "skipped": TableDefinition(
        "Skipped files and rows",
        (
            _define_column("id", "File or row", "the input that gave no image."),
            _define_column("reason", "Reason", "why it was skipped."),
        ),
    ),
    "forecast": _FORECAST,
    "recogniser_forecast": _FORECAST,
    "backtest": _BACKTEST,
    "recogniser_backtest": _BACKTEST,
    "spending": TableDefinition(
        "Error reduction by option",
        (
            _RECOGNISER,
            _define_column("option", "Option", "the change to the data."),
            _define_column(
                "gain low high",
                "Reduction (points)",
                "the expected fall in error, in percentage points, with its 95% interval.",
                format_percentage_points,
            ),
            _define_percent(
                "error", "Current error", "on the tested images whose labels are probably right."
            ),
            _define_column(
                "best", "Clearly best", "whether it gains significantly more than the others."
            ),
        ),
    ),
}

_FIRST_PAPER_TABLES = {
    "error_fit": TableDefinition(
        "Parameters of the log-log fit",
        (
            _define_column(
                "law",
                "Law",
                "error = a × N^−b + floor, for N prototypes. The paper's sizes start near 800, and "
                "its claims are judged by that fit.",
                lambda law: _LAW_NAMES.get(law, law),
            ),
            _define_column(
                "a a_low a_high", "Prefactor a", "the law's scale, with its 95% interval."
            ),
            _define_column("b b_low b_high", "Exponent b", "minus the slope in the log-log plot."),
            _define_percent(
                "floor floor_low floor_high",
                "Error floor",
                "the error that remains at any size; fixed at 0 in a pure power law.",
            ),
        ),
    ),
    "distances": TableDefinition(
        "Nearest-neighbour distances",
        (
            _FRACTION,
            *(
                _define_column(
                    f"{statistic}_{kind}",
                    f"{statistic.capitalize()} {kind}",
                    f"the {statistic} distance in pixels to the nearest prototype of {classes}.",
                )
                for statistic in ("mean", "median")
                for kind, classes in (("correct", "the same class"), ("incorrect", "another class"))
            ),
        ),
    ),
    "outlier_table": TableDefinition(
        "Outlier table",
        (_define_column("k", "k", "the number of nearest neighbours."),),
        variable_column=_define_column(
            "",
            "Fraction {}",
            "the number of patterns whose k nearest are all of other classes, when the share f of "
            "the set serves as prototypes. It is a mean over seeds and over the order of ties.",
            "{:,.1f}".format,
        ),
    ),
}

_SECOND_PAPER_TABLES = {
    "classifiers": TableDefinition(
        "Classifier comparison",
        (
            _CLASSIFIER,
            _define_percent(
                "error low high",
                "Test error",
                "the mean over each seed's random split, with its 95% interval.",
            ),
            _define_percent("paper_error", "Paper", "the error in Margulis's Table 1."),
            _define_percent(
                "error_strict low_strict high_strict",
                "Strict test error",
                "on a split that keeps each writer and each image's copies on one side.",
            ),
            _define_percent(
                "min_seed_error max_seed_error",
                "Seed range",
                "the lowest and highest test error of one seed.",
            ),
            _define_column("seed_count", "Seeds", "the number of splits drawn."),
            _define_column("scaling", "Scaling", "the pixel scaling that cross-validation chose."),
            _define_column("setting", "Setting", "the hyperparameter that cross-validation chose."),
            _define_column("converged", "Converged", "whether the solver reached its tolerance."),
            _define_column("train", "Train", "the number of training images in a split."),
            _define_column("test", "Test", "the number of test images in a split."),
        ),
    ),
    "classifier_pairs": TableDefinition(
        "Paired tests of the classifiers",
        (
            _define_column(
                "split", "Split", "plain is random; strict keeps writers and copies apart."
            ),
            _CLASSIFIER,
            _define_column(
                "other_classifier",
                "Compared with",
                "another model, on the same test images.",
                get_classifier_legend_label,
            ),
            _define_column(
                "difference low high",
                "Difference (points)",
                "the first error minus the second, in percentage points, with its 95% interval.",
                format_percentage_points,
            ),
            _define_column(
                "p_value",
                "p-value",
                "the probability of a difference at least this large if the errors were equal.",
                format_p_value,
            ),
        ),
    ),
    "fewest_components": TableDefinition(
        "PCA comparison",
        (
            _CLASSIFIER,
            _define_column(
                "components",
                "Components",
                "the fewest principal components tried that come within the margin of the best.",
            ),
            _define_percent(
                "accuracy", "Accuracy", "on the test images, with that many components."
            ),
            _define_percent("best", "Best accuracy", "the highest with any number of components."),
            _define_column(
                "margin",
                "Margin (points)",
                "the accepted loss of accuracy, in percentage points.",
                format_percentage_points,
            ),
        ),
    ),
}

# By table name, which is unique across sections.
TABLE_DEFINITIONS = _AUDIT_TABLES | _FIRST_PAPER_TABLES | _SECOND_PAPER_TABLES
