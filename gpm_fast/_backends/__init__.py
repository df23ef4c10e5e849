"""Kernels and their launchers, behind one small interface. They know nothing of modules."""
