"""The workloads and the timing that `gpm-fast bench` and the suite in bench/ share."""
