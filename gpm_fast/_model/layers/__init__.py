"""For each kind of module that can be projected: its input as rows, its weight as a matrix."""
