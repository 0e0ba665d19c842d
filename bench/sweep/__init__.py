"""Seeded random workloads, which find the shapes that the standard rows miss."""
