"""Turns a layer's samples into an orthonormal basis."""
