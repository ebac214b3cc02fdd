"""The largest input that rackfabric takes. Past a limit it refuses at once, without taking the memory."""

MAX_FILE_BYTES = 64 * 2**20  # Tables and logs: a file is held in memory a few times over while it is read.
MAX_TOML_BYTES = 2**20  # About 15,000 steps; the standard library takes seconds over a megabyte of TOML.
MAX_JSON_BYTES = 8 * 2**20  # Parsed JSON takes up to 30 times the memory of its text.
MAX_GRAPHML_BYTES = 32 * 2**20  # About 300,000 cables; networkx needs about 0.5 kB for each.
MAX_GRAPHML_DEFAULTS = 32  # Keys with a default value, each of which is copied to every node or edge.
MAX_NESTING = 32  # Real files nest 5 deep; far deeper ones would overflow the parsers' stack.
MAX_TABLE_ROWS = 2_000_000  # Every pair of 1,400 ranks, one to a row.
MAX_TABLE_CELLS = 10_000_000  # A square matrix of 3,000 ranks; a cell takes about 60 bytes while it is read.
MAX_LOG_LINES = 1_000_000  # Room for the debug output of a thousand ranks around the results.
MAX_SIZE_BYTES = 1e18  # An exabyte is more than the memory of any cluster.
MAX_QUANTITY = 1e30  # Any other quantity, in its base unit: products of a few must stay finite.
MIN_QUANTITY = 1e-30  # The least above zero, so that quotients stay finite too.
MAX_SIZES = 1_000  # Sizes in one sweep; doubling from a byte to an exabyte takes 60.
MAX_LISTED_NUMBERS = 2_000_000  # Numbers in a list such as "0-71", when nothing else bounds them.
MAX_RACKS = 20_000  # 1.44 million Helios GPUs; the link limit is met first on most designs.
MAX_LINKS = 100_000_000  # Directed links; building and routing take about 130 bytes for each.
MAX_PORTS = 4_096  # Ports of a switch, or GPUs of a rack: eight times today's largest.
MAX_EXTENDS = 16  # Topology files that extend one another.
MAX_IMPORTED_NODES = 8_192  # Routing on a general graph keeps two numbers for each pair of nodes.
MAX_EXPORTED_LINKS = 4_000_000  # networkx takes about 600 bytes for each.
MAX_GPU_KINDS = 12_000  # Differently wired or damaged GPUs in one all-to-all; a few numbers for each pair.
MAX_HASHED_PATHS = 12_000_000  # ECMP paths hashed one by one; more are estimated statistically.
MAX_FAIR_ENTRIES = 50_000_000  # Flows times the links that each crosses, at about 60 bytes an entry.
MAX_TASKS = 1_000_000  # Steps of all jobs, repeats counted; each takes about 30 us and 500 bytes.
MAX_MEASUREMENTS = 100_000  # Measured times to predict at once; each takes about 0.3 ms.
