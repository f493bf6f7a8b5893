"""Text of the findings about nearest-neighbor distances."""


def describe_mean_distances(correct: float, incorrect: float) -> str:
    return (
        f"With all prototypes, the mean Hamming distance to the nearest neighbour is {correct:.0f} "
        f"pixels in the correct class, and {incorrect:.0f} in an incorrect class."
    )


def describe_outcomes(outcome_counts: dict[str, int]) -> str:
    breakdown = ", ".join(f"{outcome}: {size:,}" for outcome, size in outcome_counts.items())
    return f"Patterns across the fractions, {breakdown}."
