"""Build the packs' artefacts, and check their versions against their tags. Nothing here publishes."""
