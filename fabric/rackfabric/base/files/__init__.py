"""Read files as people really save them, and write files safely. Nothing here knows what the files mean."""
