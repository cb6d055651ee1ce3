"""Making, packing and installing workload packages."""
