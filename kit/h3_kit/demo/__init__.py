"""`hatch run demo`: the five packs at work in a real ComfyUI server."""
