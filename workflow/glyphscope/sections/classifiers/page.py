"""Text of the findings about the second paper's classifiers."""

from glyphscope.papers.display_names import get_classifier_phrase
from glyphscope.report.formatting import format_count, format_interval, format_percent

_PAPER_TRAIN_COUNT_PER_CLASS = 1500


def describe_best_classifier(
    classifier: str, error: list[float], strict_error: float | None, paper_error: float | None
) -> str:
    subject = get_classifier_phrase(classifier)
    text = f"Of the classifiers, {subject} has the lowest test error: {format_interval(error)}"
    if strict_error is not None:
        text += f", or {format_percent(strict_error)} with groups and copies kept apart"
    if paper_error is not None:
        text += f"; Margulis reports {paper_error:.1%}"
    return f"{text}."


def describe_sample_sizes(
    train_count: int, test_count: int, class_count: int, seed_count: int
) -> str:
    text = (
        f"This uses {format_count(seed_count, 'random draw')} of {train_count:,} training and "
        f"{test_count:,} test images"
    )
    if train_count != _PAPER_TRAIN_COUNT_PER_CLASS * class_count:
        text += ", scaled from the paper's 1,500 and 300 a class"
    return f"{text}."


def describe_class_subset(class_count: int) -> str:
    return f"Only the {class_count} largest classes with six patterns or more take part."


def describe_convergence_failure(classifier: str) -> str:
    return f"A fit of {get_classifier_phrase(classifier)} did not converge; raise max_iterations."


def describe_selected_k(k: int) -> str:
    return f"Cross-validation chooses k = {k}."


def describe_strict_split_failure(reason: str) -> str:
    return f"There is no stricter figure: {reason}."


def describe_full_dataset_error(train_count: int, error: list[float], has_converged: bool) -> str:
    caveat = "" if has_converged else ", without having converged"
    return (
        f"Trained on all {train_count:,} training images, the polynomial SVM errs on "
        f"{format_interval(error)}{caveat}."
    )
