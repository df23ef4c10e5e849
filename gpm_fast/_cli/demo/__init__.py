"""The demo: a small transformer learns digits in waves."""
