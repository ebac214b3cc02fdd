"""The same requests, with their times in each form that people hold."""

import json
from datetime import UTC, datetime, timedelta, timezone

import pytest
from pytest import approx

from rackfabric import InputError
from rackfabric.formats.requests import read_requests
from rackfabric.formats.traffic import read_flows

# They cross midnight, so that the day matters.
START, ARRIVALS_S = datetime(2023, 11, 16, 23, 59, 58, tzinfo=UTC), [0, 1, 5, 9]
MOMENTS = [START + timedelta(seconds=s) for s in ARRIVALS_S]
EPOCH_S = [round(moment.timestamp()) for moment in MOMENTS]
AZURE, MOONCAKE = "TIMESTAMP,ContextTokens,GeneratedTokens", "timestamp,input_length,output_length"


def table(header, times):
    return header + "\n" + "".join(f'"{time}",{100 + row},7\n' for row, time in enumerate(times))


def objects(header, times):
    return [dict(zip(header.split(","), (time, 100 + row, 7), strict=True)) for row, time in enumerate(times)]


def json_lines(header, times):
    return "\n".join(map(json.dumps, objects(header, times)))


def json_array(header, times):
    return json.dumps(objects(header, times), indent=1)


def dated(form, hours=0):
    return [f"{moment.astimezone(timezone(timedelta(hours=hours))):{form}}" for moment in MOMENTS]


@pytest.mark.parametrize("write", [table, json_lines, json_array])
@pytest.mark.parametrize(
    ("header", "times"),
    [
        (MOONCAKE, [1000 * s for s in ARRIVALS_S]),
        (MOONCAKE, EPOCH_S),
        *((AZURE, [s * scale for s in EPOCH_S]) for scale in (1, 10**3, 10**6, 10**9)),
        (AZURE, [round(25569 + s / 86400, 10) for s in EPOCH_S]),
        ("Timestamp,Request tokens,Response tokens", [s + 0.5 for s in ARRIVALS_S]),
        ("timestamp_ms,prompt_tokens,completion_tokens", [1000 * s for s in ARRIVALS_S]),
        ("Timestamp (ms),input_tokens,output_tokens", [1000 * s for s in ARRIVALS_S]),
        ("arrivalUs,input_tokens,output_tokens", [10**6 * s for s in ARRIVALS_S]),
        ("arrival_s,input_length,output_length", ARRIVALS_S),
        (AZURE, [f"{1000 * s} ms" for s in ARRIVALS_S]),
        *(
            (AZURE, dated(form))
            for form in (
                "%Y-%m-%dT%H:%M:%SZ",
                "%m/%d/%Y %I:%M:%S %p",
                "%d/%m/%Y %H:%M:%S",
                "%d.%m.%Y %H:%M:%S",
                "%Y/%m/%d %H:%M:%S,000",
                "%d %b %Y %H:%M:%S UTC",
                "%Y%m%d%H%M%S",
                "%Y%m%d %H%M%S",
                "%Y-%m-%d_%H-%M-%S",
                "%Y-%m-%d %H:%M:%S.000 +0000 UTC",
                "%a %b %d %Y %H:%M:%S GMT+0100 (Central European Standard Time)",
                "%Y-%m-%dT%H:%M:%S+01:00[Europe/Paris]",
                "[%d/%b/%Y:%H:%M:%S +0000]",
                "%b %d, %Y @ %H:%M:%S.000",
            )
        ),
        (AZURE, dated("%Y-%m-%d %H:%M:%S%z", 2)[:2] + dated("%Y-%m-%d %H:%M:%S UTC%z", -5)[2:]),
        (AZURE, dated("%a %b %d %H:%M:%S PDT %Y", -7)[:2] + dated("%a %b %d %H:%M:%S PST %Y", -8)[2:]),
    ],
)
def test_each_form_gives_the_same_requests(saved, write, header, times):
    requests = read_requests(saved(write(header, times)))
    assert "4 requests arrive over 9 s, 0.444 a second" in requests.in_words
    assert requests.arrival_s == approx(ARRIVALS_S, abs=1e-4)
    assert requests.input_tokens.tolist() == [100, 101, 102, 103]


@pytest.mark.parametrize(
    ("text", "told", "span_s"),
    [
        (table(AZURE, ["01/02/2024 00:00", "02/02/2024 00:00"]), "day-first", 86_400),
        (table(AZURE, ["01/02/2024 00:00", "02/02/2024 00:00"]), "month-first", 31 * 86_400),
        (table(AZURE, [45246.12345, 45248.12345]), "s", 2),
        (table(AZURE, [45246.12345, 45248.12345]), "d", 2 * 86_400),
        (table(MOONCAKE, [0.5, 2.5]), "ms", 0.002),
        (json_lines(AZURE, [0, 30]), "s", 30),
    ],
)
def test_what_is_ambiguous_is_refused_until_the_option_settles_it(saved, text, told, span_s):
    with pytest.raises(InputError, match="time_format"):
        read_requests(saved(text))
    assert read_requests(saved(text), time_format=told).arrival_s[-1] == approx(span_s)


@pytest.mark.parametrize(
    ("times", "told", "message"),
    [
        (["15:46.7", "15:47.1"], None, "line 2: TIMESTAMP: '15:46.7' is not a date"),
        (["2024-01-02 10:00 CST"], None, "time zone as"),
        (["13/01/2024 10:00", "01/13/2024 10:00"], None, "some dates start with the day"),
        (["2024-01-02 10:00"], "ms", "ms does not apply"),
        ([1, 2], "day-first", "day-first does not apply"),
        ([0, 1e9], None, "over ten years apart"),
        (["#DIV/0!", 1, 2], None, "line 2: TIMESTAMP: '#DIV/0!' is not a number"),
        ([0, ""], None, "line 3: TIMESTAMP: the cell is empty"),
    ],
)
def test_times_that_cannot_be_read_are_named(saved, times, told, message):
    with pytest.raises(InputError, match=message):
        read_requests(saved(table(AZURE, times)), time_format=told)


@pytest.mark.parametrize("times", [dated("%d %b %Y %H:%M:%S"), [1000 * s for s in EPOCH_S]])
def test_flows_on_the_calendar_start_from_the_earliest(saved, times):
    text = "src,dst,bytes,timestamp\n" + "".join(f"0,1,10,{time}\n" for time in times)
    assert read_flows(saved(text), 2).start_s == approx(ARRIVALS_S)
