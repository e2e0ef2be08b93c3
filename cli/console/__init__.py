"""The console's wiring: from a set-up to a scene, the local server, and the single-file export."""
