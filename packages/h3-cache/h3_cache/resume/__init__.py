"""H3 Resume: keep each answer of the model on disk, so that the same job never computes it twice.

The sampler always runs from its first step. `layer.py` answers the model calls that `store.py` has kept for the job,
and `job.py` says what makes two runs the same job.
"""
