"""Builds the lessons and the manual into a static site: `python -m website [FOLDER]`."""
