"""The dense backends: what each needs, and the override that runs one."""
