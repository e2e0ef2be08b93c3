"""`python -m cutaway.cli`."""

from .app import main

main()
