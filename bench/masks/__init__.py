"""`python -m bench.masks`: masks, bias and dropout, beside FlexAttention and cuDNN."""
