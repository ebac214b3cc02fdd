"""Simulate GPU cluster networks: how fast collectives run, what limits them, and what to buy.

The names in `__all__` are the public interface, and stay in every release. Everything else may change.
"""

import lazy_loader

# __init__.pyi lists the names. Each is imported on first use: NumPy alone would double the time of `--help`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
