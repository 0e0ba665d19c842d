"""Times onepass beside every peer that is installed. Run it as `python -m bench`."""
