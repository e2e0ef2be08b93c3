"""Explanations, terminal views, figures and the console's pages. They draw recorded data and run nothing."""
