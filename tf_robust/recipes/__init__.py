"""Turns gin files and keywords into plain settings. Only this package knows gin."""
