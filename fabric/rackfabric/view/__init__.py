"""Tables, charts and answers as plain data, and their renderers. Nothing here knows about clusters."""
