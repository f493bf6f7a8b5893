"""The values that Margulis reports, and the data sets to which they apply."""

PAPER_PRESETS = {"MNIST": ("mnist", "mnist-5k"), "notMNIST": ("notmnist-small", "notmnist-large")}
MIN_PROTOCOL_IMAGE_COUNT = 18_000  # 1,500 + 300 images in each of 10 classes
PAPER_K = 3
PAPER_ERRORS = {  # Table 1
    "MNIST": {"logistic": 0.096, "linear_svm": 0.111, "polynomial_svm": 0.041, "knn": 0.066},
    "notMNIST": {"logistic": 0.106, "linear_svm": 0.146, "polynomial_svm": 0.077, "knn": 0.105},
}
PAPER_KNEES = {"MNIST": 20, "notMNIST": 15}  # principal components, from the text on Fig. 4
PAPER_FULL_MNIST_ERROR = 0.03  # an upper bound


def find_paper_dataset(preset: str | None, image_count: int) -> str | None:
    """Return "MNIST" or "notMNIST" if `preset` is that set and is large enough for the protocol."""
    names = [name for name, presets in PAPER_PRESETS.items() if preset in presets]
    return names[0] if names and image_count >= MIN_PROTOCOL_IMAGE_COUNT else None
