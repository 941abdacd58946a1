"""Says how far the rounds of a benchmark differ."""

from statistics import NormalDist, quantiles


def spread(values, digits):
    low, middle, high = quantiles(values, n=4)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def interval(values):
    """Returns the 95% confidence interval of the median, by order statistics."""
    own, away = sorted(values), round(NormalDist().inv_cdf(0.975) * len(values) ** 0.5 / 2)
    return (
        f"{own[max(0, len(own) // 2 - away - 1)]:.3f} to {own[min(len(own) - 1, len(own) // 2 + away)]:.3f}"
    )
