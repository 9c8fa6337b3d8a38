"""The commands. Only this package knows gin and flags."""
