"""Whole jobs, from their inputs to a run folder."""
