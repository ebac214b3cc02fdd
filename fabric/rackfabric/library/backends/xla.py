"""XLA, the TPU's compiler. It builds each collective for the torus, which is what tuned software does."""

from rackfabric.library.backends.tuned import Tuned

LIBRARY = Tuned
