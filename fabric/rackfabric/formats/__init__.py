"""Other tools' files, in and out, as plain data.

A folder holds each family of formats: `fabrics`, `jobs`, `logs`, `traces` and `traffic`. Its `__init__.py`
lists the family's readers, and a file's content decides which of them reads it. To add a format, write a
module that returns the family's data, and add it to that list.
"""
