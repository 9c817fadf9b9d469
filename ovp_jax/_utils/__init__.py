"""Atomic files, terminal output, plots and tree paths."""
