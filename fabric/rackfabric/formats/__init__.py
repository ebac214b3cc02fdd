"""Other tools' files, read into plain data: test logs and graphs."""
