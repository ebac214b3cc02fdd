"""Reading and writing files as people really save them. Nothing here knows what the files mean."""
