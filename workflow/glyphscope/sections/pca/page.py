"""Text of the findings about principal components."""

from glyphscope.report.formatting import format_count, format_interval, format_percent
from glyphscope.sections.classifiers.page import describe_convergence_failure

__all__ = ["describe_convergence_failure"]  # `Section.render_findings` looks it up in this module


def describe_knee(
    knee: list[float], gain_fraction: float, accuracy: float, paper_knee: int | None
) -> str:
    value, low, high = knee
    comparison = f"; Margulis reports about {paper_knee}" if paper_knee else ""
    return (
        f"With PCA, accuracy has its knee at {value:.3g} components ({low:.3g} to {high:.3g})"
        f"{comparison}. There the classifiers' mean accuracy is {format_percent(accuracy)}, which "
        f"is {gain_fraction:.0%} of its best gain over chance."
    )


def describe_required_components(component_count: int, margin: float, accuracy: float) -> str:
    return (
        f"{component_count} principal components keep the best classifier within "
        f"{format_count(round(100 * margin, 4), 'point')} of its {format_percent(accuracy)} "
        "accuracy."
    )


def describe_explained_variance(fraction: list[float]) -> str:
    return f"The first three components explain {format_interval(fraction)} of the variance."


def describe_sample_sizes(train_count: int, test_count: int, seed_count: int) -> str:
    return (
        f"This uses {format_count(seed_count, 'random draw')} of {train_count:,} training and "
        f"{test_count:,} test images."
    )
