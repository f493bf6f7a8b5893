"""The claims of Margulis, on one dataset and on the difference between notMNIST and MNIST."""

from math import inf

from glyphscope.papers.claim_declaration import (
    AnalysedDataset,
    Claim,
    Requirement,
    make_size_requirement,
)
from glyphscope.papers.display_names import get_classifier_phrase
from glyphscope.papers.margulis_values import (
    MIN_PROTOCOL_IMAGE_COUNT,
    PAPER_ERRORS,
    PAPER_FULL_MNIST_ERROR,
    PAPER_K,
    PAPER_KNEES,
    PAPER_PRESETS,
)

_KNEE_TOLERANCE = 1.5  # the factor, either way, that "about 20 components" allows
_check_protocol_size = make_size_requirement(MIN_PROTOCOL_IMAGE_COUNT)
_FOUR_CLASSIFIERS = "the paper's four classifiers in classifiers.models"


def make_preset_requirement(name: str) -> Requirement:
    """Return a requirement for a preset of `name` that is large enough for the paper's protocol."""

    def check_preset(dataset: AnalysedDataset) -> str | None:
        if dataset.preset not in PAPER_PRESETS[name]:
            return f"is not a preset of {name}"
        return _check_protocol_size(dataset)

    return check_preset


def _make_error_claim(classifier: str, dataset_name: str, paper_error: float) -> Claim:
    phrase = get_classifier_phrase(classifier)
    return Claim(
        id=f"{classifier}_error_on_{dataset_name.lower()}",
        text=f"{phrase[0].upper()}{phrase[1:]} errs on {paper_error:.1%} of {dataset_name}",
        paper_value=str(paper_error),
        measure="its test error",
        source=f"classifiers/error_of_{classifier}",
        unit="percent",
        evidence="classifiers",
        accepted_range=(round(paper_error - 0.013, 3), round(paper_error + 0.013, 3)),
        estimate_needs=f"{classifier} in classifiers.models",
        requirements=(make_preset_requirement(dataset_name),),
    )


SECOND_PAPER_CLAIMS = [
    Claim(
        id="polynomial_svm_best",
        text="The polynomial SVM is best",
        paper_value="yes",
        measure="the best other error less its error",
        source="classifiers/svm_margin",
        unit="points",
        evidence="classifiers",
        accepted_range=(0, inf),
        estimate_needs=_FOUR_CLASSIFIERS,
    ),
    Claim(
        id="knn_second",
        text="kNN is second",
        paper_value="yes",
        measure="the smaller of its margins to the SVM and to the linear classifiers",
        source="classifiers/knn_second",
        unit="points",
        evidence="classifiers",
        accepted_range=(0, inf),
        estimate_needs=_FOUR_CLASSIFIERS,
    ),
    Claim(
        id="small_k_best",
        text="A small k is best",
        paper_value=str(PAPER_K),
        measure="test error of the tuned k above 5 less that of the tuned k up to 5",
        source="classifiers/small_k_margin",
        unit="points",
        evidence="k_choice",
        accepted_range=(0, inf),
        estimate_needs="values of k on both sides of 5 in classifiers.models.knn",
    ),
    Claim(
        id="polynomial_svm_error_on_full_mnist",
        text="The polynomial SVM errs on under 3% with all of MNIST",
        paper_value=f"under {PAPER_FULL_MNIST_ERROR}",
        measure="its test error",
        source="classifiers/whole_set",
        unit="percent",
        evidence="classifiers",
        accepted_range=(-inf, PAPER_FULL_MNIST_ERROR),
        estimate_needs="the set's name in classifiers.on_whole_set",
        requirements=(make_preset_requirement("MNIST"),),
    ),
    *(
        Claim(
            id=f"component_count_on_{dataset_name.lower()}",
            text=f"Accuracy on {dataset_name} drops below about {component_count} components",
            paper_value=str(component_count),
            measure="the knee: the components that give 95% of the best gain over chance",
            source="pca/knee",
            evidence="components",
            accepted_range=(
                round(component_count / _KNEE_TOLERANCE, 1),
                component_count * _KNEE_TOLERANCE,
            ),
            estimate_needs="two or more values in pca.components",
            requirements=(make_preset_requirement(dataset_name),),
        )
        for dataset_name, component_count in PAPER_KNEES.items()
    ),
    *(
        _make_error_claim(classifier, dataset_name, paper_errors[classifier])
        for classifier in PAPER_ERRORS["MNIST"]
        for dataset_name, paper_errors in PAPER_ERRORS.items()
    ),
]

# Each is judged on notMNIST's estimate less MNIST's.
CROSS_DATASET_CLAIMS = [
    Claim(
        id="notmnist_harder",
        text="notMNIST is harder",
        paper_value="0.030",
        measure="its mean error of the four classifiers less MNIST's",
        source="classifiers/mean_error",
        unit="points",
        evidence="classifiers",
        accepted_range=(0, inf),
        estimate_needs=_FOUR_CLASSIFIERS,
    ),
    Claim(
        id="notmnist_smaller_linear_gap",
        text="The gap between linear and non-linear is smaller on notMNIST",
        paper_value="-0.026",
        measure="its gap from the better linear classifier to the SVM, less MNIST's",
        source="classifiers/linear_gap",
        unit="points",
        evidence="classifiers",
        accepted_range=(-inf, 0),
        estimate_needs=_FOUR_CLASSIFIERS,
    ),
    Claim(
        id="notmnist_larger_leading_components",
        text="notMNIST's leading components are larger",
        paper_value="yes",
        measure="its share of variance in three components less MNIST's",
        source="pca/leading_share",
        unit="points",
        evidence="spectra",
        accepted_range=(0, inf),
        estimate_needs="three principal components",
    ),
    Claim(
        id="notmnist_lower_dimension",
        text="notMNIST is lower-dimensional",
        paper_value="yes",
        measure="its intrinsic dimension less MNIST's, among 16,000 patterns",
        source="shape/dimension_among_16000",
        evidence="dimensions",
        accepted_range=(-inf, 0),
        estimate_needs="16,000 distinct patterns",
    ),
]
