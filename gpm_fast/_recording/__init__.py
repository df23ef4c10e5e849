"""Runs a model under hooks, and turns its layers' inputs into bases."""
