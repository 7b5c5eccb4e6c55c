"""One sampling run: the object that holds it, its scope, its layers in the block loop, and what it reports."""
