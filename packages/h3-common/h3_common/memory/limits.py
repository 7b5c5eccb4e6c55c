"""Moved to the model room."""

from ..model.limits import *  # noqa: F403
