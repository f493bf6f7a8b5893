"""The noise model: P(label | image) = sum over classes of P(class | image) P(label | class).

P(class | image) is a softmax over the weighted evidence. P(label | class) is the transition
matrix: a background noise rate plus the detected systematic errors. Both are fitted jointly.
Anchor points make them identifiable: the predictions with the largest margins are assumed to be
correct, so a label that contradicts one is wrong.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit, ndtr, softmax

from glyphscope.label_issues import params
from glyphscope.label_issues.evidence import Evidence
from glyphscope.label_issues.systematic import SystematicNoise


class Transitions(NamedTuple):
    """P(label | candidate) = intercept + noise_rate * slope. Both are images x candidates."""

    intercept: np.ndarray
    slope: np.ndarray

    def compute_probabilities(self, noise_rate: float) -> np.ndarray:
        return self.intercept + np.float32(noise_rate) * self.slope


class NoiseModel(NamedTuple):
    weights: np.ndarray  # one per predictor
    biases: np.ndarray  # one per class, then 0 for the columns without a class
    noise_rate: float

    def compute_logits(self, evidence: Evidence) -> np.ndarray:
        logits: np.ndarray = evidence.features @ self.weights + self.biases[evidence.classes]
        return logits + evidence.offsets


def _get_feature_scale(evidence: Evidence) -> np.ndarray:
    sample = evidence.features[:: len(evidence.features) // params.MAX_FIT_SIZE + 1]
    scale: np.ndarray = np.sqrt(np.mean(sample.max(axis=1) ** 2, axis=0)) / 2 + 1e-3
    return scale


def make_initial_model(evidence: Evidence, class_count: int) -> NoiseModel:
    scale = _get_feature_scale(evidence)
    weights = params.PRIOR_WEIGHT_SUM / len(scale) / scale
    biases = np.zeros(class_count + 1, np.float32)
    return NoiseModel(weights.astype(np.float32), biases, params.INITIAL_NOISE_RATE)


def compute_logit_margins(logits: np.ndarray) -> np.ndarray:
    """Return the largest minus the second largest of each row of `logits`."""
    second, best = np.partition(logits, -2, axis=1)[:, -2:].T
    margins: np.ndarray = best - second
    return margins


def compute_transitions(
    classes: np.ndarray, logits: np.ndarray, systematic_noise: SystematicNoise
) -> Transitions:
    """Return P(label | candidate) for `classes`, as a linear function of the noise rate.

    A background error draws its label by class frequency or by similarity to the image.
    """
    labels = classes[:, 0]
    class_fractions = np.bincount(labels, minlength=classes.max() + 2) / len(labels)
    similarity = softmax(logits.astype(float) / params.SIMILAR_CLASS_TEMPERATURE, axis=1)
    similar_class_probability = similarity[:, :1] / np.maximum(
        1 - similarity, similarity[:, :1] + 1e-30
    )
    random_probability = class_fractions[labels, None] / np.maximum(
        1 - class_fractions[classes], 1e-9
    )
    background = (
        params.SIMILAR_CLASS_FRACTION * similar_class_probability
        + (1 - params.SIMILAR_CLASS_FRACTION) * random_probability
    )
    background[:, 0] = 0
    intercept = np.where(
        classes == systematic_noise.source[:, None], systematic_noise.rate[:, None], 0
    )
    intercept[:, 0] = systematic_noise.retention
    return Transitions(
        intercept.astype(np.float32),
        (background - intercept).astype(np.float32),
    )


def _select_anchors(logits: np.ndarray, transitions: Transitions, scale: float) -> np.ndarray:
    """Return the rows with the largest margins.

    Their count is proportional to `scale`, and falls as the misclassification rate rises.
    """
    order = np.argsort(-compute_logit_margins(logits), kind="stable")
    is_disputed = transitions.intercept[order, logits.argmax(axis=1)[order]] == 0
    baseline_count = len(order) // params.ANCHOR_BASELINE_DIVISOR + 1
    misclassification_rate = max(is_disputed.mean() - is_disputed[:baseline_count].mean(), 0)
    fraction = (
        scale * params.MAX_ANCHOR_FRACTION * np.exp(-params.ANCHOR_DECAY * misclassification_rate)
    )
    return order[: int(fraction * len(order))]


def fit_noise_model(
    evidence: Evidence,
    transitions: Transitions,
    sample_weights: np.ndarray,
    initial_model: NoiseModel,
    anchor_scale: float = 1,
) -> NoiseModel:
    """Return the maximum a posteriori model.

    `initial_model` also selects the anchors, and `anchor_scale` multiplies their count.
    """
    rows = np.random.default_rng(0).permutation(len(sample_weights))[: params.MAX_FIT_SIZE]
    evidence = evidence.select_rows(rows)
    transitions = Transitions(*(values[rows] for values in transitions))
    sample_weights = sample_weights[rows]
    scale = _get_feature_scale(evidence)
    weight_count = len(scale)
    prior_weights = make_initial_model(evidence, 0).weights * scale
    features = (evidence.features / scale).reshape(-1, weight_count).astype(float)
    bias_index = (evidence.classes % len(initial_model.biases)).ravel()
    offsets = evidence.offsets.astype(float).ravel()
    initial_logits = initial_model.compute_logits(evidence)
    anchors = _select_anchors(initial_logits, transitions, anchor_scale)
    anchor_cells = anchors, initial_logits[anchors].argmax(axis=1)
    anchor_weights = params.ANCHOR_WEIGHT * sample_weights[anchors]
    total_weights = sample_weights + np.bincount(anchors, anchor_weights, len(rows))

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        rate = expit(parameters[0])
        weights = parameters[1 : 1 + weight_count]
        biases = np.append(parameters[1 + weight_count :], 0)
        logits = features @ weights + biases[bias_index] + offsets
        prior = softmax(logits.reshape(evidence.classes.shape), axis=1)
        joint = prior * transitions.compute_probabilities(rate)
        marginal = joint.sum(axis=1) + 1e-30
        marginal_weights = sample_weights / marginal
        residuals = prior * total_weights[:, None] - joint * marginal_weights[:, None]
        residuals[anchor_cells] -= anchor_weights
        weight_offsets = weights - prior_weights
        loss = (
            -sample_weights @ np.log(marginal)
            - anchor_weights @ np.log(prior[anchor_cells] + 1e-30)
            + params.WEIGHT_PRIOR_PRECISION / 2 * weight_offsets @ weight_offsets
            + params.BIAS_PRIOR_PRECISION / 2 * biases @ biases
            - np.log(rate) / 2  # Jeffreys's prior
        )
        rate_gradient = -marginal_weights @ np.vecdot(prior, transitions.slope) - 0.5 / rate
        bias_gradient = np.bincount(bias_index, residuals.ravel(), len(biases))
        gradient = [
            [rate_gradient * rate * (1 - rate)],
            residuals.ravel() @ features + params.WEIGHT_PRIOR_PRECISION * weight_offsets,
            (bias_gradient + params.BIAS_PRIOR_PRECISION * biases)[:-1],
        ]
        return loss, np.hstack(gradient)

    bounds = [tuple(logit(params.NOISE_RATE_BOUNDS))] + [(0, None)] * weight_count
    bounds += [(None, None)] * (len(initial_model.biases) - 1)
    initial_parameters = np.hstack(
        [logit(initial_model.noise_rate), initial_model.weights * scale, initial_model.biases[:-1]]
    )
    options = {"maxiter": 40, "ftol": 1e-5}
    fitted_parameters = minimize(
        compute_loss, initial_parameters, jac=True, bounds=bounds, options=options
    ).x
    return NoiseModel(
        (fitted_parameters[1 : 1 + weight_count] / scale).astype(np.float32),
        np.append(fitted_parameters[1 + weight_count :], 0).astype(np.float32),
        float(expit(fitted_parameters[0])),
    )


def compute_count_interval(
    logits: np.ndarray,
    transitions: Transitions,
    noise_rate: float,
    is_error: np.ndarray,
    sample_weights: np.ndarray,
) -> tuple[float, float]:
    """Return the 95% credible interval of the wrong-label count, marginalised over the noise rate.

    `is_error` is images x candidates, and marks the true classes for which the label is wrong.
    """
    prior = softmax(logits, axis=1)
    totals = [np.vecdot(prior, values).astype(float) for values in transitions]
    errors = [np.vecdot(prior * is_error, values).astype(float) for values in transitions]
    # A grid uniform in sqrt(rate) is Jeffreys's prior, and stabilises the posterior's variance.
    step = 0.25 / np.sqrt(sample_weights.sum() + 1)
    roots = np.sqrt(noise_rate) + step * np.arange(-20, 21)
    log_densities = []
    means = []
    variances = []
    for rate in roots[(roots > 0) & (roots < 1)] ** 2:
        marginal = totals[0] + rate * totals[1] + 1e-30
        probabilities = np.clip((errors[0] + rate * errors[1]) / marginal, 0, 1)
        log_densities.append(sample_weights @ np.log(marginal))
        means.append(probabilities.sum())
        variances.append(probabilities @ (1 - probabilities))
    standard_deviations = np.sqrt(variances) + 1e-3
    counts = np.linspace(
        np.min(means - 4 * standard_deviations), np.max(means + 4 * standard_deviations), 2000
    )
    cumulative = ndtr((counts[:, None] - means) / standard_deviations) @ softmax(log_densities)
    low, high = np.interp([0.025, 0.975], cumulative, counts)
    return max(float(low), 0), float(high)
