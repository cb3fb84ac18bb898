"""Times workloads beside other libraries, in one run."""
