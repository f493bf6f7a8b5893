"""Axes, image grids and fonts that the sections' figures share."""
