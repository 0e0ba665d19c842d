"""The part of `flash_attn.layers` that goes with attention."""
