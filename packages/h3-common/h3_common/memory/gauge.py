"""Moved to the run room."""

from ..run.gauge import Reading, gauge

__all__ = ["Reading", "gauge"]
