"""Traces of recorded jobs: one rank's file, or a folder of them. Every reader returns a `RankTrace`."""
