"""Recorded jobs, as plain data. One file reads each format."""
