"""The environment variables that force NCCL's or RCCL's choices, as commands and debug lines show them."""

import re
from collections import deque
from collections.abc import Iterable

from rackfabric.formats.logs.run import LoggedRun, without_colours
from rackfabric.formats.logs.software import MODELLED, reported_software, unmodelled_in

_NAME = rf"(?<!\w)({MODELLED})\b"
# A value is a list such as "^LL,LL128" or "ring;allreduce:tree". It ends before the next NAME= or command.
_WORD = r"\^?\w{1,30}+(?!=)"
_LIST = rf"{_WORD}(?:(?:[,:]|;(?=\w{{1,30}}:)){_WORD}){{0,40}}"
_VALUE = rf"""(?:["']([\w^,:; ]{{0,200}})["']|({_LIST})|(?=[\s;]|$))"""
_ASSIGNED = re.compile(rf"{_NAME}(?:=| = ){_VALUE}")
_BY_HYDRA = re.compile(rf"(-g?env +{_NAME}) +")  # MPICH's mpiexec takes "-genv NAME value".
_REPORTED = re.compile(rf"{_NAME} set by environment to ({_LIST})")
_ADVICE = re.compile(r"[NR]CCL (?:INFO|WARN)|\(NCCL_\w+=\w+\)")
_COMMENT = re.compile(r"(?<!\S)#.*")
_ROOT_PROMPT = re.compile(r"^\s*# (?=.*_perf)")
_STATEMENT_END = re.compile(r"&&|;(?!\w{1,30}:)")
_SHELL_WORD = re.compile(r"(?<!\S)(export|unset|declare -x)\s")
_MAX_LINE_CHARACTERS = 20_000


def forced_in(text: str) -> tuple[tuple[str, str], ...]:
    """Return the variables that some text sets, in order of their names. The last value of each counts."""
    return sorted_variables(_assigned(without_colours(text)))


def forced_in_entries(entries: Iterable[object]) -> dict[str, str]:
    """Return the variables among a process's NAME=value entries. Mentions in other values do not count."""
    found = {}
    for entry in (entry.replace(" ", "") for entry in entries if isinstance(entry, str)):
        name, _, value = entry.partition("=")
        if match := _ASSIGNED.match(entry):
            found[name] = _value(match)
        found |= reported_software(entry) if name == "FI_PROVIDER" else unmodelled_in(f"{name}={value[:1]}")
    return found


def sorted_variables(forced: dict[str, str]) -> tuple[tuple[str, str], ...]:
    """Return the modelled variables in order of their names, without those that were set to nothing."""
    return tuple(sorted(item for item in forced.items() if item[1] and re.fullmatch(MODELLED, item[0])))


class EnvironmentTracker:
    """Collects the variables that a log's lines set, until they are applied to a run.

    An export lasts until it is changed. A command's variables, and the library's reports, apply to one run.
    """

    def __init__(self) -> None:
        self._exported: dict[str, str] = {}
        self._commanded: dict[str, str] = {}
        self._reported: dict[str, str] = {}

    @property
    def has_command(self) -> bool:
        """Whether a command has set variables for a run that has not begun."""
        return bool(self._commanded)

    def read(self, line: str) -> None:
        line = line[:_MAX_LINE_CHARACTERS]
        self._reported |= reported_software(line)
        if "CCL_" not in line:
            return
        self._reported.update(_REPORTED.findall(line))
        if "set by environment" in line:
            self._reported |= unmodelled_in(line)
        if _ADVICE.search(line):  # The library's messages suggest settings that the run did not have.
            return
        for statement in _STATEMENT_END.split(_COMMENT.sub("", _ROOT_PROMPT.sub("", line))):
            word = _SHELL_WORD.search(statement)
            if not word:
                self._commanded |= _assigned(_BY_HYDRA.sub(r"\1=", statement)) | unmodelled_in(statement)
                continue
            unset = dict.fromkeys(re.findall(r"[NR]CCL_\w+", statement), "")
            changed = unset if word[1] == "unset" else _assigned(statement) | unmodelled_in(statement)
            self._exported |= changed
            self._commanded = {name: value for name, value in self._commanded.items() if name not in changed}

    def apply_all(self, run: LoggedRun) -> None:
        """Apply all the collected variables to a run that has no rows yet."""
        run.forced = self._exported | run.forced | self._commanded
        self._commanded = {}
        self.apply_reported(run)

    def apply_reported(self, run: LoggedRun) -> None:
        """Apply the variables that the library has reported, which it may do at any time during a run."""
        run.forced |= self._reported
        self._reported = {}


def apply_preceding_variables(runs: list[LoggedRun], text: str) -> list[LoggedRun]:
    """Apply to each run the variables set on earlier lines of `text`, unless it lists its own environment."""
    lines = enumerate(text.split("\n"), start=1) if "CCL" in text else ()
    unread = deque((number, line) for number, line in lines if "CCL" in line and not _is_json_string(line))
    environment = EnvironmentTracker()
    for run in sorted(runs, key=lambda run: run.line):
        while unread and unread[0][0] < run.line:
            environment.read(unread.popleft()[1])
        # A run with its own list still uses up its command's variables.
        environment.apply_all(LoggedRun(run.line) if run.states_environment else run)
    return runs


def _is_json_string(line: str) -> bool:
    return '"' in line[: line.index("CCL")] and line.rstrip().endswith(('",', '"', "}", "]"))


def _assigned(text: str) -> dict[str, str]:
    return {match[1]: _value(match) for match in _ASSIGNED.finditer(text)}


def _value(match: re.Match[str]) -> str:
    return (match[2] or match[3] or "").replace(" ", "")
