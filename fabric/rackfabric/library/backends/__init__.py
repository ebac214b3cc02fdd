"""One file for each collective library. Settings name a library by its file, whose `LIBRARY` is its class."""
