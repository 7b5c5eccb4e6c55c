"""What the two caches share. Read the files in this order:

- `cache.py`: a cache's part in a run, and which of two runs.
- `rehearsal.py` tries the sampler without its guider, to learn how it behaves.
- `skip_plan.py` chooses the steps to skip, and `skipper.py` skips one.
- `replay.py` runs the sampler, keeps its answers (`answers.py`), and starts it again when a skipped one is corrected.
- `forecast.py` has the estimates and their audits.
- `summary.py` says what happened, and what to do.
"""
