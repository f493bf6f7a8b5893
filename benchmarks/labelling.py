"""Label 5,000 real images round by round, and compare with randomly chosen labels."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import glyphscope
from benchmarks import shifts
from benchmarks.row import BenchmarkContext, Row
from glyphscope.label_issues.junk import detect_junk_against_reference
from glyphscope.recognisers.kernel_ridge import predict_kernel_ridge
from glyphscope.recognisers.shape import compute_shape_features
from glyphscope.shift.labelling import LabellingRound

TUNING_SOURCES = "KMNIST", "Hijja"
HELD_OUT_SOURCES = "MNIST", "notMNIST", "USPS"
_SEEDS = range(3)
_IMAGE_COUNT = 5000
_LABEL_BUDGET = 300
_RANDOM_LABEL_COUNT = 1000


class Outcome(NamedTuple):
    """The true errors of one round's predictions."""

    error_count: int
    is_in_range: bool  # whether the estimated range holds the true error
    estimate_ratio: float  # estimated over true error
    accepted_count: int
    accepted_error_count: int


def _make_first_round(images: np.ndarray) -> LabellingRound:
    """Return the round that the section `label_next` builds for `images` without labels."""
    glyphs = glyphscope.load(images, labels=False, ink="light")
    is_junk = detect_junk_against_reference(glyphs, np.ones(len(glyphs), bool), False, glyphs)
    features = compute_shape_features(glyphs, 1)
    return LabellingRound(features, glyphs.label_codes, glyphs.copies, glyphs.units, is_junk)


def _reveal_labels(
    labelling: LabellingRound, truth: np.ndarray, rows: np.ndarray
) -> LabellingRound:
    labels = labelling.labels.copy()
    labels[rows] = truth[rows]
    return replace(labelling, labels=labels)


def _evaluate_round(labelling: LabellingRound, truth: np.ndarray) -> Outcome:
    is_error = labelling.predicted != truth[labelling.unlabelled]
    estimate = labelling.estimate_error()
    return Outcome(
        is_error.sum(),
        estimate.low <= is_error.mean() <= estimate.high,
        estimate.value / is_error.mean(),
        labelling.is_accepted.sum(),
        is_error[labelling.is_accepted].sum(),
    )


def _count_supervised_errors(features: np.ndarray, truth: np.ndarray) -> int:
    """Return the errors of `shape` when it is trained on the leading images."""
    train, test = np.split(np.arange(len(truth)), [_RANDOM_LABEL_COUNT])
    probabilities = predict_kernel_ridge(
        features[train], truth[train], features[test], truth.max() + 1, 0
    )
    return int(np.sum(probabilities.argmax(axis=1) != truth[test]))


def _summarise_outcomes(workload: str, outcomes: list[Outcome]) -> Row:
    _, is_in_range, ratios, accepted_counts, error_counts = np.array(outcomes, float).T
    estimates = (
        f"range holds the error in {is_in_range.sum():.0f} of {len(outcomes)}; "
        f"median estimate {np.median(ratios):.1f}x the error"
    )
    accepted_errors = (
        f"error on accepted {error_counts.sum() / max(accepted_counts.sum(), 1):.2%}, "
        f"worst {np.max(error_counts / np.maximum(accepted_counts, 1)):.2%}"
    )
    return Row(workload, estimates, f"mean accepted {accepted_counts.mean():,.0f}", accepted_errors)


def measure_source(bench: BenchmarkContext, source: str) -> Iterator[Row]:
    all_images, all_labels = shifts.load_shuffled_dataset(bench.data_directory, source)
    rounds, final_rounds, random_rounds, biased_rounds, supervised_counts = [], [], [], [], []
    for seed in _SEEDS:
        rows = np.random.default_rng(seed).permutation(len(all_labels))[:_IMAGE_COUNT]
        truth = all_labels[rows]
        first_round = labelling = _make_first_round(all_images[rows])
        while len(labelling.labelled) < _LABEL_BUDGET:
            labelling = _reveal_labels(labelling, truth, labelling.select_picks(labelling.size))
            rounds.append(_evaluate_round(labelling, truth))
        assert len(labelling.labelled) == _LABEL_BUDGET
        final_rounds.append(rounds[-1])
        for outcomes, labelled_rows in (
            (random_rounds, np.arange(_RANDOM_LABEL_COUNT)),
            (biased_rounds, np.flatnonzero(truth != seed)[:_LABEL_BUDGET]),
        ):
            outcomes.append(
                _evaluate_round(_reveal_labels(first_round, truth, labelled_rows), truth)
            )
        supervised_counts.append(_count_supervised_errors(first_round.features, truth))
    accepted_count = np.mean([outcome.accepted_count for outcome in final_rounds])
    picked, self_trained = (
        np.array([outcome.error_count for outcome in outcomes]) / _IMAGE_COUNT
        for outcomes in (final_rounds, random_rounds)
    )
    supervised = np.array(supervised_counts) / _IMAGE_COUNT
    yield Row(
        f"{source}, 300 picks",
        f"{picked.mean():.2%}, {accepted_count:,.0f} accepted",
        f"1,000 at random {supervised.mean():.2%}; with self-training {self_trained.mean():.2%}",
        f"below both in {np.sum(picked < np.minimum(supervised, self_trained))} of {len(_SEEDS)}",
    )
    yield _summarise_outcomes(f"{source}, every round", rounds)
    yield _summarise_outcomes(f"{source}, 1,000 at random", random_rounds)
    yield _summarise_outcomes(f"{source}, 300 at random, one class missing", biased_rounds)


def run(bench: BenchmarkContext) -> Iterator[Row]:
    for source in *TUNING_SOURCES, *HELD_OUT_SOURCES:
        yield from measure_source(bench, source)
