"""A name in the source has one meaning."""

import re
from collections import Counter
from pathlib import Path

import rackfabric


def test_no_two_classes_have_one_name():
    sources = (path.read_text(encoding="utf-8") for path in Path(rackfabric.__file__).parent.rglob("*.py"))
    names = Counter(name for text in sources for name in re.findall(r"(?m)^class (\w+)", text))
    assert names["Cluster"] == 1
    assert [name for name, count in names.items() if count > 1] == []
