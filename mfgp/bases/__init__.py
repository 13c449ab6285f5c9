"""Bases: linear maps from coefficients to values at points."""
