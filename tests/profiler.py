"""Events of a PyTorch profiler trace, for tests that write their own."""


def event(category, name, start_us, lasts_us, **arguments):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "tid": 1,
        "ts": start_us,
        "dur": lasts_us,
        "args": arguments,
    }
