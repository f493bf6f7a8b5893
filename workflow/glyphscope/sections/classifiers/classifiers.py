"""The second paper's table of classifier errors over all seeds, with intervals and paired tests."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from glyphscope.errors import NotPossible
from glyphscope.papers.experiments import ClassifierResult
from glyphscope.papers.margulis_values import PAPER_ERRORS, find_paper_dataset
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result
from glyphscope.stats.intervals import Estimate
from glyphscope.stats.repeated_holdout import PooledSample

_MAX_SMALL_K = 5  # the largest k that the estimate `small_k_margin` counts as small
_MISSING_ESTIMATE = Estimate(np.nan, np.nan, np.nan)


class SplitResults(NamedTuple):
    """The results of all classifiers and seeds on one kind of split."""

    results: Mapping[str, Sequence[ClassifierResult]]  # by classifier, then by seed
    sample: PooledSample

    def get_errors(self, classifier: str) -> np.ndarray:
        """Return the 0-1 loss of each prediction of `sample`."""
        return np.concatenate([result["wrong"] for result in self.results[classifier]])

    def get_errors_by_k(self) -> np.ndarray:
        return np.hstack([result["by_k"]["wrong"] for result in self.results["knn"]])

    def estimate_error(self, classifier: str) -> Estimate:
        return self.sample.estimate_rate(self.get_errors(classifier))


def _load_split_results(inputs: Inputs, need: Need) -> SplitResults:
    results = defaultdict(list)
    for key, result in inputs.iter_artifacts(need):
        results[key.model].append(result)
    test_rows = [result["test_rows"] for result in next(iter(results.values()))]
    return SplitResults(dict(results), PooledSample.from_draws(test_rows, inputs.glyphs.units))


def _build_error_row(name: str, plain: SplitResults, strict: SplitResults | None) -> dict[str, Any]:
    results = plain.results[name]
    strict_results = strict.results[name] if strict else []
    error = plain.estimate_error(name)
    strict_error = strict.estimate_error(name) if strict else _MISSING_ESTIMATE
    seed_errors = [np.mean(result["wrong"]) for result in results]
    return {
        "classifier": name,
        "error": error.value,
        "low": error.low,
        "high": error.high,
        "error_strict": strict_error.value,
        "low_strict": strict_error.low,
        "high_strict": strict_error.high,
        "scaling": results[0]["hyperparameters"]["scaling"],
        "setting": results[0]["hyperparameters"]["setting"],
        "converged": all(result["converged"] for result in [*results, *strict_results]),
        "train": results[0]["train"],
        "test": len(results[0]["wrong"]),
        "seed_count": len(results),
        "min_seed_error": min(seed_errors),
        "max_seed_error": max(seed_errors),
    }


def _compare_pairs(split: SplitResults, split_name: str) -> pd.DataFrame:
    rows = []
    for name, other_name in combinations(split.results, 2):
        differences = split.get_errors(name) - split.get_errors(other_name)
        difference = split.sample.estimate_difference(differences)
        p_value = split.sample.compute_p_value(differences)
        rows.append((split_name, name, other_name, *difference, p_value))
    columns = ["split", "classifier", "other_classifier", "difference", "low", "high", "p_value"]
    return pd.DataFrame(rows, columns=columns)


def _tabulate_k_choice(split: SplitResults) -> pd.DataFrame:
    rows = []
    if "knn" in split.results:
        by_k = split.results["knn"][0]["by_k"]
        rows = [
            (k, *split.sample.estimate_rate(errors), cv_error)
            for k, errors, cv_error in zip(
                by_k["k"], split.get_errors_by_k(), by_k["cv_error"], strict=True
            )
        ]
    table = pd.DataFrame(rows, columns=["k", "error", "low", "high", "cv_error"])
    return table.assign(chosen=table["cv_error"].rank(method="first") == 1)


def _estimate_rankings(split: SplitResults) -> dict[str, Estimate]:
    """Return the estimates that compare the paper's four classifiers, if all were run.

    A classifier's margin is the lowest competing error minus its error.
    """
    if not set(PAPER_ERRORS["MNIST"]) <= set(split.results):
        return {}
    svm = split.get_errors("polynomial_svm")
    knn = split.get_errors("knn")
    linear = [split.get_errors("logistic"), split.get_errors("linear_svm")]
    estimate_minimum = split.sample.estimate_min_difference
    return {
        "svm_margin": estimate_minimum([errors - svm for errors in (*linear, knn)]),
        "knn_second": estimate_minimum([knn - svm, *(errors - knn for errors in linear)]),
        "linear_gap": estimate_minimum([errors - svm for errors in linear]),
        "mean_error": split.sample.estimate_rate(np.mean([svm, knn, *linear], axis=0)),
    }


def _select_compared_k(k_choice: pd.DataFrame) -> list[int]:
    """Return the rows of the best small k and the best large k, by cross-validation error."""
    is_large = k_choice["k"] > _MAX_SMALL_K
    return list(k_choice.groupby(is_large)["cv_error"].idxmin()) if is_large.any() else []


def _generate_findings(
    errors: pd.DataFrame, plain: SplitResults, class_count: int
) -> Iterator[Finding]:
    best = errors.loc[errors["error"].idxmin()]
    error = list(map(float, best[["error", "low", "high"]]))
    strict_error = list(map(float, best[["error_strict", "low_strict", "high_strict"]]))
    is_strict_reported = strict_error != error and pd.notna(best["error_strict"])
    values = {
        "classifier": best["classifier"],
        "error": error,
        "strict_error": strict_error[0] if is_strict_reported else None,
        "paper_error": float(best["paper_error"]) if pd.notna(best["paper_error"]) else None,
    }
    yield Finding("best_classifier", values)
    tested_class_count = int(plain.results[best["classifier"]][0]["classes"])
    values = {
        "train_count": int(best["train"]),
        "test_count": int(best["test"]),
        "class_count": tested_class_count,
        "seed_count": int(best["seed_count"]),
    }
    yield Finding("sample_sizes", values)
    if tested_class_count < class_count:
        yield Finding("class_subset", {"class_count": tested_class_count})
    for name in errors["classifier"][~errors["converged"]]:
        yield Finding("convergence_failure", {"classifier": name})


def run(inputs: Inputs) -> Result:
    plain = _load_split_results(inputs, Need.PLAIN_FITS)
    notes = []
    try:
        strict = _load_split_results(inputs, Need.STRICT_FITS)
    except NotPossible as reason:
        strict = None
        notes.append(Finding("strict_split_failure", {"reason": str(reason)}))
    splits = {"plain": plain}
    if strict and strict.results != plain.results:
        splits["strict"] = strict
    errors = pd.DataFrame(_build_error_row(name, plain, strict) for name in plain.results)
    paper_dataset = find_paper_dataset(inputs.plan.preset, inputs.plan.image_count)
    paper_errors = PAPER_ERRORS[paper_dataset] if paper_dataset else {}
    errors["paper_error"] = [paper_errors.get(name, np.nan) for name in plain.results]

    estimates = {f"error_of_{name}": plain.estimate_error(name) for name in plain.results}
    estimates |= _estimate_rankings(plain)
    k_choice = _tabulate_k_choice(plain)
    compared_rows = _select_compared_k(k_choice)
    k_choice["compared"] = k_choice.index.isin(compared_rows)
    if compared_rows:
        small_k_errors, large_k_errors = plain.get_errors_by_k()[compared_rows]
        estimates["small_k_margin"] = plain.sample.estimate_difference(
            large_k_errors - small_k_errors
        )

    findings = list(_generate_findings(errors, plain, len(inputs.glyphs.classes)))
    findings += [Finding("selected_k", {"k": k}) for k in k_choice["k"][k_choice["chosen"]]]
    return Result(
        tables={
            "classifiers": errors,
            "classifier_pairs": pd.concat(
                _compare_pairs(split, split_name) for split_name, split in splits.items()
            ),
            "tuning": pd.concat(
                pd.DataFrame(
                    {"split": split_name, "classifier": name, **result["hyperparameters"]["grid"]}
                )
                for split_name, split in splits.items()
                for name, (result, *_) in split.results.items()
            ),
            "k_choice": k_choice,
        },
        findings=findings + notes,
        estimates=estimates,
    )
