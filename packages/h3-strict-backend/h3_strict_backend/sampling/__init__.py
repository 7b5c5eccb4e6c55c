"""One sampling run under verification, and its receipt."""
