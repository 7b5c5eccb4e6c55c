"""Development kit: the real ComfyUI, the miniature, the demo and the benchmarks. No pack ships it."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
