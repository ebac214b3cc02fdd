"""Collective libraries: which algorithms each can run, what they cost, and which it chooses."""
