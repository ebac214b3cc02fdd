"""The questions that users ask, each a thin function that returns data."""
