"""Moved to `run/storage.py`."""

from ..run.storage import Store

__all__ = ["Store"]
