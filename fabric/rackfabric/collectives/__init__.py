"""Which rank sends what to whom, and in what order. Nothing here knows about links."""
