"""Moved to `run/storage.py`."""

from ..run.storage import PinnedOffload

__all__ = ["PinnedOffload"]
