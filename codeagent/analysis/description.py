"""What a model is told of a source. Where there is no room for all of it, what bears on the question comes first."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from codeagent.agents.describer import Describer
from codeagent.agents.tables.columns import Column
from codeagent.agents.tables.profile import TableProfile
from codeagent.core.jsonable import is_frame
from codeagent.core.text import clip
from codeagent.data.inputs import About, Inputs
from codeagent.data.notes import listed
from codeagent.databases import Database
from codeagent.search import Index

_HEADING = "These variables are already loaded:"
_OTHERS = "Also loaded, and described only in brief. Look at one before you use it:"
_QUERIES = (
    "too large for memory. {variable}.sql(query) runs one DuckDB SELECT and gives a DataFrame, so filter and aggregate "
    "in SQL, with ORDER BY where order matters. A query may also name any other such table, and any DataFrame variable."
)
_ROOM_AROUND_A_TABLE, _ROOM_OF_A_DOCUMENT, _ROOM_OF_A_BRIEF = 3000, 5000, 200
_ROOM_OF_A_COLUMN, _SLACK = 50, 200
_MOST_OF_A_DATABASE = 10**6
_MOST_FILES_NAMED = 60
# A refusal's first words say what kind of fault it is. What follows may quote the file.
_KIND_OF_FAULT = re.compile(r"(?:sheet .*?: )?([\w ,-]*)")
_FLAG = re.compile(r"--[a-z-]+ \S+ \((\w+=.*?)\)")  # Of the two spellings of an option, code can use the second.


class Description:
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        tables = {name: value for name, value in inputs.symbols.items() if not self._about(name).table}
        self._samples: dict[str, list[str]] = {}
        self._profiles = {name: TableProfile(value) for name, value in tables.items() if is_frame(value)}

    def text(self, private: bool, room: int, question: str, describer: Describer, without: Collection[str]) -> str:
        names = [name for name in self._inputs.symbols if name not in without and not self._about(name).part_of]
        if not names:
            return ""
        left = room - len(_HEADING) - 1
        needs = {name: min(self._need(name, private), left) for name in names}
        detailed, briefs = names, ""
        if sum(needs.values()) > left and names[1:]:
            ranked = self._ranked(names, question, private)
            detailed, spent = ranked[:1], needs[ranked[0]]
            while (spent := spent + needs[ranked[len(detailed)]]) <= left * 2 // 3:
                detailed = ranked[: len(detailed) + 1]
            briefs = self._briefs(ranked[len(detailed) :], private, left // 3)
        texts = self._details(detailed, private, left - len(briefs) - 1, describer, needs, question)
        return _fitted("\n".join(filter(None, [_HEADING, *texts, briefs])).split("\n"), room)

    def _about(self, name: str) -> About:
        return self._inputs.about.get(name, About())

    def _variable(self, name: str) -> str:
        return self._inputs.read_as.get(name, name)

    def _need(self, name: str, private: bool) -> int:
        """The room for a description that is of use."""
        columns = sum(len(column) + _ROOM_OF_A_COLUMN for column in self._inputs.columns.get(name, ()))
        own = columns + _ROOM_OF_A_COLUMN if name in self._profiles else len(self._line(name, private)) + _SLACK
        return own + len(self._surroundings(name, private, _ROOM_OF_A_DOCUMENT)) + 2

    def _ranked(self, names: list[str], question: str, private: bool) -> list[str]:
        """In private, the order must not tell what the files hold."""
        texts = {}
        for name in names:
            about = self._about(name)
            quoted = () if private else (*about.files, *about.context)
            texts[name] = " ".join([name, name, *self._inputs.columns.get(name, ()), *quoted])
        return list(dict.fromkeys([*(name for name, _ in Index(texts).search(question, limit=None)), *names]))

    def _details(
        self, names: list[str], private: bool, room: int, describer: Describer, needs: dict[str, int], question: str
    ) -> list[str]:
        scale = min(1, room / sum(needs[name] for name in names))
        frames = {name: self._inputs.symbols[name] for name in names if name in self._profiles}
        own, around = {}, {}
        for name in names:
            share = int(needs[name] * scale)
            if isinstance(value := self._inputs.symbols[name], Database):
                own[name] = value.describe(name, private=private, room=share, question=question)
            elif name not in frames:
                own[name] = _fitted(self._line(name, private).split("\n"), share)
            spare = share - len(own.get(name, "")) if scale == 1 or name in own else share // 3
            around[name] = self._surroundings(name, private, spare)
        room -= sum(len(text) + 1 for text in (*own.values(), *around.values()))
        variables = {self._variable(name): frame for name, frame in frames.items()}
        told = describer.describe_symbols(variables, private=private, room=room, kept=self._profiles)
        own |= dict(zip(frames, told, strict=True))
        return [text for name in names for text in (own[name], around[name])]

    def _line(self, name: str, private: bool) -> str:
        """What a symbol is, if it is no DataFrame."""
        about, value, variable = self._about(name), self._inputs.symbols[name], self._variable(name)
        if isinstance(value, Database):
            return value.describe(name, private=private, room=_MOST_OF_A_DATABASE)
        if about.table:
            rows = "" if private or about.rows is None else f" of {about.rows} rows"
            columns = (f"  {column!r}: {kind}" for column, kind in self._inputs.columns[name].items())
            what = _QUERIES.format(variable=variable)
            if any(kind.startswith("timestamp ") for kind in self._inputs.columns[name].values()):
                what += f" Its session's time zone is {self._inputs.zone}."
            return "\n".join([f'{variable}: the table "{about.table}"{rows}, {what} Its columns:', *columns])
        if variable != name:  # In a script of format 1.
            return f"{variable}: a sqlite3 connection for pd.read_sql, with {list(self._inputs.columns[name])}"
        if not isinstance(value, Path):
            return f"{variable}: list[str], the text of each page of a PDF"
        line = f"{variable}: pathlib.Path of a read-only {value.suffix} file, to read with your own code."
        if not about.reason:
            return line
        fault = _KIND_OF_FAULT.match(about.reason)
        reason = f"{fault[1].strip()} ..." if private and fault else _FLAG.sub(r"\1", about.reason)
        return f"{line} It could not be loaded as a table: {clip(reason, 400)}"

    def _surroundings(self, name: str, private: bool, room: int) -> str:
        if isinstance(self._inputs.symbols[name], Database):
            return ""
        about = self._about(name)
        parts = [part for part, each in self._inputs.about.items() if each.part_of == name] if about.files[1:] else []
        lines = []
        if about.files[1:]:
            files = clip(listed(list(map(repr, about.files)), _MOST_FILES_NAMED), 500)
            count, names = ("several", "") if private else (len(about.files), f": {files}")
            lines.append(f"The rows of {count} files, which its last column tells apart{names}")
        elif not private and about.files:
            is_path = isinstance(self._inputs.symbols[name], Path)
            origin = "It is the file {!r}" if is_path else "Already read from {!r}, which code cannot open"
            lines.append(origin.format(about.files[0]))
        if parts:
            lines.append(f"Each file's rows are also a variable: {clip(', '.join(parts), 200)}")
        if name in self._inputs.columns:
            room = min(room, _ROOM_AROUND_A_TABLE)
        if private:
            return _remarks(lines, room)
        # Neither may crowd out the other: a title may hold the unit, and a doubt may say what the table lacks.
        context = [*about.context, *self._sample_lines(name)]
        first = _remarks([*lines, *about.doubts], max(room // 2, room - len(_remarks(context, room)) - 1))
        return "\n".join(filter(None, [first, _remarks(context, room - len(first) - 1)]))

    def _sample_lines(self, name: str) -> list[str]:
        if name not in self._samples:
            import pandas as pd

            sample = self._about(name).sample
            columns = (Column(column, pd.Series(cells, dtype="str")) for column, cells in sample.items())
            lines = [f"  {column.name!r}: {column.wordings[2]}" for column in columns if len(column.cells)]
            rows = max(map(len, sample.values()), default=0)
            self._samples[name] = lines and [f"In its first {rows} rows alone; later ones may differ:", *lines]
        return self._samples[name]

    def _briefs(self, names: list[str], private: bool, room: int) -> str:
        """A line for each while there is room, and then only the names."""
        lines, variables = [_OTHERS], list(map(self._variable, names))
        left = room - len(_OTHERS) - sum(len(variable) + 2 for variable in variables)
        for name, variable in zip(names, variables, strict=True):
            columns = self._inputs.columns.get(name, ())
            what = f"DataFrame with {list(columns)}" if name in self._profiles else self._line(name, private)
            line = f"{variable}: {what.removeprefix(f'{variable}: ').partition(chr(10))[0][:_ROOM_OF_A_BRIEF]}"
            if name in self._profiles and not private and (context := self._about(name).context):
                line += f"  # {clip(' / '.join(context), _ROOM_OF_A_BRIEF)}"  # No look at the frame would show it.
            if (left := left - len(line) + len(variable) + 1) < 0:
                break
            lines.append(line)
        rest, most = variables[len(lines) - 1 :], room - len("\n".join(lines)) - 50
        fitting = next((count for count in range(len(rest)) if (most := most - len(rest[count]) - 2) < 0), len(rest))
        return "\n".join(filter(None, [*lines, listed(rest, fitting) + ", which dir() lists" * (fitting < len(rest))]))


def _remarks(lines: Iterable[str], room: int) -> str:
    return _fitted((f"  # {line}" for line in lines), room)


def _fitted(lines: Iterable[str], room: int) -> str:
    """As many whole lines as fit."""
    text = "\n".join(lines)
    if len(text) <= room:
        return text
    ending = "\n  # ... and more"
    kept = text[: max(room - len(ending), 0)]
    return kept and (kept.rpartition("\n")[0] or kept) + ending
