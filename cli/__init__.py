"""The `cutaway` command and the console's server: wiring only."""
