"""Workloads: packages, and the files that users bring."""
