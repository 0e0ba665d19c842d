"""A model served with continuous batching: `python -m bench.serving`."""
