"""What a file's rows hold, told from the columns of its first: lengths, token ids or text."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from packattn.packing.files.lengths import LENGTH_COLUMNS
from packattn.packing.files.rows import Row
from packattn.packing.files.token_ids import is_list
from packattn.packing.text.forms import FIRST_COLUMNS, Form, choose_form

_NUMBER_COLUMNS = ("input_ids", *LENGTH_COLUMNS)
_HEADER = "Any header must be the file's first line"


class LengthColumn(NamedTuple):
    column: str


class IdColumn(NamedTuple):
    column: str


Schema: TypeAlias = LengthColumn | IdColumn | Form


class ColumnChoice(NamedTuple):
    """The columns that the user named, and whether an option asks for chats."""

    column: str | None = None
    prompt: tuple[str, ...] = ()
    completion: str | None = None
    prefers_chats: bool = False

    def named(self) -> list[str]:
        return [name for name in (self.column, *self.prompt, self.completion) if name]

    def wanted(self, tokenises: bool) -> set[str]:
        """The names that make a line a header."""
        return {*self.named(), *FIRST_COLUMNS, *(() if tokenises else _NUMBER_COLUMNS)}


def find_schema(row: Row, choice: ColumnChoice, tokenises: bool) -> Schema:
    names = row.values.keys()
    found = f"found {', '.join(names)[:200]}"
    if missing := [name for name in choice.named() if name not in names]:
        raise ValueError(f"{row.where}: expected a column named {missing[0]}, {found}. {_HEADER}")
    if tokenises:
        form = choose_form(names, *choice, where=row.where, advice="; choose one with --column")
        if form is None:
            raise ValueError(
                f"{row.where}: expected text, messages, conversations, prompt and completion, or "
                f"instruction and output; {found}. Name yours with --prompt-column and "
                f"--completion-column, or with --column if one holds it all. {_HEADER}"
            )
        return form
    column = choice.column or next((name for name in _NUMBER_COLUMNS if name in names), None)
    if column is None:
        is_text = names & FIRST_COLUMNS
        advice = "Text needs --tokenizer" if is_text else "Name the right one with --column"
        raise ValueError(
            f"{row.where}: expected a column of input_ids or length, {found}. {advice}. {_HEADER}"
        )
    has_ids = column not in LENGTH_COLUMNS and is_list(row.values[column])
    return IdColumn(column) if column == "input_ids" or has_ids else LengthColumn(column)
