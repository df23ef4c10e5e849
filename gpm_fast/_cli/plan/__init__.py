"""`gpm-fast plan`: what protection would cost a sharded model."""
