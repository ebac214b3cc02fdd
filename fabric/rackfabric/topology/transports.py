"""The transports of a scale-out network."""

TRANSPORTS = ("infiniband", "roce", "uec", "slingshot", "efa")
DEFAULT_TRANSPORT = "infiniband"
