"""Protecting a model: recording, optimiser hooks and the report."""
