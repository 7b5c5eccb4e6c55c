"""Workflows for the real server: the usual graph in API format, and saved ones moved onto the miniature."""

from typing import Any

Prompt = dict[str, dict[str, Any]]  # a workflow in API format: its nodes by id
