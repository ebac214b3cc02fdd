import pytest

from rackfabric.base import limits
from rackfabric.base.errors import InputError
from rackfabric.base.files.table import read_table

COLUMNS = {"part_name": ("part", "item"), "time_us": (), "bytes": ("size",)}


def read(path):
    table = read_table(path, COLUMNS, optional=["bytes"])
    sizes = table.sizes("bytes") if "bytes" in table else table.numbers("bytes", empty=0)
    return table.text("part_name"), table.numbers("time_us").tolist(), sizes.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "part_name,time_us,bytes\na b,1.25,2000\nc,1500,3e6\n",
        "Part Name; Time (us); Size\na b; 1,25; 2 kB\nc; 1.500; 3.000.000\n",
        'sep=,\nPART,TIME_US,BYTES\n"a b","1,25",2000\nc,1500,"3 000 000"\n',
        'part,time_us,bytes\na b,1.25,"2,000"\nc,"1,500","3,000,000"\n',
        "Parts, by time\n\n\tsize (MB)\tpart\ttime_us\t\n\t0.002\ta b\t1.25\t\n\t\t\t\t\n\t3\tc\t1500\t\n",
        "| part | time_us | size_kb |\n|---|--:|---|\n| a b | 1.25 | 2 |\n| c | 1500 | 3000 |\n",
        '# part time_us bytes\n"a b"   1.25  2000\n# a "remark\nc 1500 3000000 # another\n',
        'part,time_us,bytes,note\na b,1.25,2000,"two\nlines"\npart,time_us,bytes,note\nc,1500,3000000\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(saved, text):
    assert read(saved(text)) == (["a b", "c"], [1.25, 1500], [2000, 3e6])


def test_three_decimals_read_where_another_cell_shows_the_decimal_mark(saved):
    assert read(saved("part;time_us\na;1,250\nb;7,5\n"))[1] == [1.25, 7.5]
    assert read(saved("part;time_us\na;1.250\nb;7.5\n"))[1] == [1.25, 7.5]
    assert read(saved("part;time_us;bytes\na;1,250;0,5\n"))[1] == [1.25]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("a,b\n1,2\n", "needs the columns part_name, time_us"),
        ("part,bytes\na,1\n", "line 1: the header lacks time_us"),
        ("part,time_us\n\n", "no rows"),
        ("part,item,time_us\na,b,1\n", "'part' and 'item' may both be 'part_name'"),
        ("title\n\npart,time_us\na,1\n\nb,x\n", "line 6: time_us: 'x' is not a number"),
        ("part,time_us\na,nan\n", "line 2: time_us: 'nan'"),
        ("part,time_us\na\n", "line 2: time_us: the cell is empty"),
        ("time_us,part\n1,a\n#N/A,b\n", "line 3: time_us: '#N/A'"),
        ("part,time_us\na,1,000\n", "line 2: the row has more cells"),
        ("part,time_us,,\na,1,000,\n", "line 2: the row has more cells"),
        ("part;time_us\na;1,000\n", "line 2: time_us: '1,000' is ambiguous"),
        ("part;time_us\na;1.000\n", "line 2: time_us: '1.000' is ambiguous"),
        ("part;time_us\na;1.000\nb;1.5\nc;2,5\n", "line 2: time_us: '1.000' is ambiguous"),
        ('part,time_us\na,1\n"b,2\nc,3\n', "line 3: a quote is never closed"),
    ],
)
def test_a_fault_is_named_with_its_line(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        read(saved(text))


def test_a_table_past_a_limit_is_refused(saved):
    with pytest.raises(InputError, match="more rows than the limit"):
        read(saved("part,time_us\n" + "a,1\n" * (limits.MAX_TABLE_ROWS + 1000)))
    with pytest.raises(InputError, match="more cells than the limit"):
        read(saved("part,time_us\n" + "," * limits.MAX_TABLE_CELLS))
