"""What miopy keeps on disk: the find-db, the perf-db and compiled kernels."""
