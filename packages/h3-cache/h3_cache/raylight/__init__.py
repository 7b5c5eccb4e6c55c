"""H3 Cache on Raylight's workers. `driver.py` runs in ComfyUI's process, and `worker.py` in each worker's.

Neither imports Ray: its handles bring all that is needed.
"""
