"""Each option, declared once. Flags, TOML keys, Python arguments and the manual's tables derive from it.

Nothing here may import NumPy or pydantic: `rackfabric --help` reads these files.
"""
