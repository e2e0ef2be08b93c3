"""The arithmetic. Every operation has a few lines of numpy in `reference` and a twin of the same name in `fast`."""
