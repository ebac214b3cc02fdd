"""report.html: one offline page, with the answer first, charts to explore, and a map of the load."""
