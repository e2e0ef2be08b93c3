"""One module for each command. Each has a function `command` and a `PANEL` that places it in the help.

Every module here is imported for `--help`, so each imports the engine and other heavy code inside its function.
"""
