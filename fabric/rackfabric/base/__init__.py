"""What every other package needs: errors, units, arrays, limits, progress, options, and text files."""

__version__ = "1.2.0"
