"""The debugger for the forward pass: app.py in a terminal, and transcript.py as text or data."""
