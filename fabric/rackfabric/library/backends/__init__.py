"""One file for each collective library. Settings name a library by its file, whose `LIBRARY` is its class.

A file whose name starts with `_` is not a library, and may hold what several libraries share.
"""
