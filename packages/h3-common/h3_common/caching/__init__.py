"""What the two caches share. Read the files in this order:

- `cache.py`: a cache's part in a run. It steps aside for a rival (`rivals.py`), or else:
- `rehearsal.py` tries the sampler without its guider, to learn how it behaves.
- `skip_plan.py` chooses the steps to skip, and checks each against the audits (`audit.py`).
- `replay.py` runs the sampler, keeps its answers (`answers.py`), and starts it again when a skipped one is corrected.
- `summary.py` says what happened, and `advice.py` what to do.
"""
