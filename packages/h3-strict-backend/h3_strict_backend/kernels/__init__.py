"""The dense backends: what each needs, a verified call of one, and the choice of the fastest."""
