"""Judge any patched model against the stock one, on the same seed."""
