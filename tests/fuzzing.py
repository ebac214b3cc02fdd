"""Seeded damage to a file, to show that a reader either reads it or refuses it in so many words."""

import random

from rackfabric.base.errors import InputError

PIECES = [
    *(bytes([byte]) for byte in b"\n\n\r\t ,;|\"'#=[]{}<>&/\\:.-0019e\0\x01\x1b\xff"),
    *b"nan inf -1 1e999 1e-999 true null [] {} N/A 1,000 1.000".split(),
    *b"\xef\xbb\xbf \xc2\xb2 \xd9\xa3 \\ud800".split(),
    b"9" * 25,
    b"9" * 5000,
]


def damaged(data, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data) + 1)
        end = at + rng.choice([0, 0, 1, 1, 3, 12])
        lines = data.split(b"\n")
        kind = rng.randrange(10)
        if kind < 5:
            data = data[:at] + rng.choice(PIECES) + data[end:]
        elif kind < 7:
            data = data[:at] + data[end + 1 :]
        elif kind == 7:
            data = data[:at]
        else:
            pick = rng.randrange(len(lines))
            line = lines.pop(pick) if kind == 8 else lines[pick]
            lines.insert(rng.randrange(len(lines) + 1), rng.choice([line, b""]))
            data = b"\n".join(lines)
    return data


def fuzz(read, text, path, trials=150):
    """Return what `read` made of each damaged copy that it took, and the message for each that it refused."""
    rng = random.Random(0)
    results, messages = [], []
    for _ in range(trials):
        path.write_bytes(damaged(text.encode(), rng))
        try:
            results.append(read(path))
        except InputError as error:
            messages.append(str(error))
    assert results
    assert messages
    assert all(m.startswith(str(path)) and m.isprintable() and len(m) < 900 for m in messages)
    return results, messages
