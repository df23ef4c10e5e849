"""NSL-KDD in waves of network attacks: GPM, with and without noise, against four alternatives."""
