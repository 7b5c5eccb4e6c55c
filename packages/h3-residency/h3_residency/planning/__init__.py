"""The node H3 Residency Strategy: its inputs, its report and its summary."""
