"""Spaces: points, measures and Laplace-Beltrami spectra."""

from mfgp_spaces import *  # noqa: F403
from mfgp_spaces import __all__ as __all__
