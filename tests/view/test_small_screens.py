"""Answers stay readable in a terminal's one screen."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from calibration.made_logs import simulated_s, write_log
from rackfabric.view.answer import Answer
from rackfabric.view.table import Table
from rackfabric.view.terminal import screen_text, screen_warnings, whole_text
from rackfabric.view.words import MinorNote, shortened


def test_all_tables_share_one_screen_and_hidden_rows_are_summed():
    rows = [[f"row{number}", "word " * 30] for number in range(40)]  # two lines each
    tables = [Table(title, ["name", "text"], rows) for title in ("First", "Second", "Third")]
    answer = Answer(title="Title", finding=[], data={}, rows=[], tables=tables, short_tables=tables)
    # The fewest rows, four, take 12 lines with their headings. So three tables leave no room for a title.
    text = screen_text(answer)
    assert text.count("row0 ") == text.count("row3 ") == 2 and "Third" not in text
    assert 32 < len(text.splitlines()) <= 36
    hidden = 80 - sum(line.startswith("row") for line in text.splitlines())
    assert f"--details adds {hidden} more rows and 1 more table, and" in text
    assert whole_text(answer, may_be_wide=True).count("row39") == 3


def test_a_narrow_terminal_is_not_promised_columns_that_details_cannot_add(monkeypatch):
    table = Table("", [f"column{number}" for number in range(8)], [["123456789"] * 8])
    answer = Answer(title="Title", finding=[], data={}, rows=[], tables=[table])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "60")
    assert "A wider terminal" in screen_text(answer) and "--details" not in screen_text(answer)


def test_many_jobs_faults_and_notes_fit_one_screen_with_the_worst_hit_first(cli):
    name = "pretraining-of-the-very-large-model-for-team-alpha"
    scenario = '[cluster]\nideal = true\n"rack.gpus" = 48\n'
    for job in range(24):
        scenario += f'[[job]]\nname = "{name}-{job}"\nranks = "{2 * job}-{2 * job + 1}"\n'
        scenario += 'steps = [{ collective = "send-recv", size = "3.6 GB" }]\n'
        scenario += f'[[fault]]\nfail = "rack0/gpu{2 * job}"\nat = "1 ms"\n' if job >= 8 else ""
    Path("many.toml").write_text(scenario)
    short, whole = cli("run", "many.toml"), cli("run", "many.toml", "--details")
    assert len((short.out + short.err).splitlines()) <= 36
    assert "A fault stops job pretraining-of-the-...am-alpha-8 at 1 ms, and 15 more jobs" in short.prose
    assert "stopped by a fault" in short.out and "scale-up" not in short.out.partition("Jobs,")[2]
    assert whole.err.count("Note: A fault stopped") == 16
    assert f"{16 - short.err.count('Note:')} more notes" in short.prose


def test_no_note_that_changes_a_conclusion_is_cut_however_many_come_before_it(cli):
    scenario = "[cluster]\nideal = true\n"
    for job in range(12):
        scenario += f'[[job]]\nname = "stopped-{job}"\nranks = "{2 * job}-{2 * job + 1}"\n'
        scenario += 'steps = [{ collective = "send-recv", size = "3.6 GB" }]\n'
        scenario += f'[[fault]]\nfail = "rack0/gpu{2 * job}"\nat = "1 ms"\n'
    for gpu in (30, 31):  # 70 billion weights and their optimizer need over 1 TB.
        scenario += f'[[job]]\nname = "big-{gpu}"\nranks = "{gpu}-{gpu}"\n'
        scenario += 'train = { model = "llama-3.1-70b", tp = 1, pp = 1 }\n'
    Path("many.toml").write_text(scenario)
    done = cli("run", "many.toml")
    assert "Jobs 'big-30', 'big-31' do not fit in HBM." in done.prose, done.prose
    assert "A fault stopped job 'stopped-0'" in done.prose and "more notes" in done.prose
    assert len((done.out + done.err).splitlines()) <= 36


def test_the_notes_on_the_slow_log_outlast_those_on_sound_ones(cli):
    times_s = simulated_s("h100", "all-reduce", 2, 16)
    for number in range(12):
        log = write_log(
            Path(f"{number:02}.log"), "all-reduce", 16, 2, [t * (4 if number == 11 else 1) for t in times_s]
        )
        log.write_text("#\n" * number + log.read_text() + "17179869184 4294967296 float sum -1\n")
    for name in ("a.log", "b.log"):
        Path(name).write_text("no results\n")
    logs = sorted(map(str, Path().glob("*.log")))
    short, whole = cli("compare", *logs), cli("compare", *logs, "--details")
    assert "Note: 11.log" in short.err and "Note: 10.log" not in short.err and "Left out" in short.err
    assert "Note: 10.log" in whole.err and "--details" not in whole.prose


def test_only_minor_notes_give_way_to_the_screen():
    minor, major = [MinorNote(f"minor {n}") for n in range(20)], [f"major {n}" for n in range(20)]
    answer = Answer(title="Title", finding=[], data={}, rows=[], tables=[], warnings=[*minor, *major])
    assert screen_warnings(answer) == major
    assert screen_warnings(replace(answer, warnings=[*minor, *major[:3]])) == [*major[:3], *minor[:7]]


def test_a_command_without_details_shows_everything(cli):
    listed = cli("list").out
    assert "two-halls" in listed and "all-to-all" in listed and "--details" not in listed


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="there are no pseudo-terminals")
def test_progress_fits_the_terminal_of_standard_error_while_the_output_is_piped(monkeypatch):
    import termios

    from rackfabric.cli import status

    reader, writer = os.openpty()
    termios.tcsetwinsize(writer, (24, 30))
    monkeypatch.setattr(status, "_QUIET_S", 0)
    with os.fdopen(reader, "rb", buffering=0) as screen, os.fdopen(writer, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        with status.Status() as shown:
            shown.show("a long name\n" * 9, 0, 1)
        written = b""
        while written.count(b"\r\x1b[K") < 2:
            written += screen.read(100)
    _, line, left_behind = written.split(b"\r\x1b[K")
    assert (len(line), b"\n" in line, left_behind) == (29, False, b"")


def test_shortened_names_keep_the_ends_that_tell_them_apart():
    assert shortened("pretraining-of-a-large-model-17", 24) == "pretraining-o...model-17"
    assert shortened("rail-optimized with two NICs at 7:1", 30) == "rail-optimized...at 7:1"
