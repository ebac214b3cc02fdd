"""Results as tables, plots, files and a report."""
