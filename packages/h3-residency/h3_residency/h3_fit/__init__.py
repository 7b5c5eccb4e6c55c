"""The node H3 Fit."""
