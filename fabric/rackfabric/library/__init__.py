"""Collective libraries: which algorithms each can run, what they cost, and which it chooses.

`interface.py` says what every library answers, and `backends/` has one file for each library. `timing.py`
has the one formula for a phase's time, and `band.py` the error band around it.
"""
