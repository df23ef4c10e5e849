"""Studies that compare GPM with its paper and with the alternatives; see docs/studies.md."""
