"""The classifiers' display names, for findings, figures and claims."""

_DISPLAY_NAMES = {
    "logistic": "logistic regression",
    "linear_svm": "the linear SVM",
    "polynomial_svm": "the polynomial SVM",
    "polynomial_svm_constant": "the polynomial SVM with a constant",
    "knn": "3-NN",
}


def get_classifier_phrase(classifier: str) -> str:
    return _DISPLAY_NAMES.get(classifier, classifier)


def get_classifier_legend_label(classifier: str) -> str:
    return get_classifier_phrase(classifier).removeprefix("the ")
