"""Inference: prefill, the transfer of its cache, and decoding."""
