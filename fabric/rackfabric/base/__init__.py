"""What every other package needs: errors, units, arrays, limits, progress, options, and text files."""
