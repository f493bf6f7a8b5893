"""Confidence intervals, learning curves, power laws and forecasts."""
