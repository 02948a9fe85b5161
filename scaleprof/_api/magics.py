"""`%scaleprof` and `%%scaleprof`, for IPython and Jupyter."""

import ast
import io
import linecache
import os
import re
import shlex
from typing import Any

from IPython.core.error import UsageError as MagicError
from IPython.core.magic import needs_local_scope, no_var_expand
from IPython.display import display

from scaleprof._api.runs import profile
from scaleprof._errors import UsageError

# Each can be repeated, and is the argument of profile() with the same name.
_VALUE_NAMES = {"--device": "D", "--include": "CODE", "--exclude": "CODE", "-o": "FILE"}
_USAGE = " ".join(
    ["[--memory] [--rate HZ]", *(f"[{name} {value}]" for name, value in _VALUE_NAMES.items())]
)
_HELP = f"""Profiles a statement or a cell, and shows the page.

%scaleprof {_USAGE} STATEMENT
%%scaleprof {_USAGE}
"""


def register(shell: Any) -> None:
    def scaleprof(line: str, cell: str | None = None, local_ns: Any = None) -> Any:
        try:
            return _profile(shell, line, cell, local_ns)
        except _Refusal as error:
            raise MagicError(f"{error}.") from None

    scaleprof.__doc__ = _HELP
    shell.register_magic_function(no_var_expand(needs_local_scope(scaleprof)), "line_cell")


class _Refusal(Exception):
    """Apart from UsageError, which the cell's own code may raise."""


def _profile(shell: Any, line: str, cell: str | None, local_names: Any) -> Any:
    options, statement = _parse(line)
    if cell is not None and statement:
        raise _Refusal(f"%%scaleprof takes only {_USAGE}; put {statement!r} on the next line")
    if not (cell or statement).strip():
        raise _Refusal("there is nothing to profile; give %scaleprof a statement, or use a cell")
    number = len(shell.history_manager.input_hist_raw) - 1
    if cell is None:
        body, last = _compile(shell, statement, f"%scaleprof In[{number}]")
    else:  # the comment keeps the lines' numbers as the cell has them
        body, last = _compile(shell, f"# %%scaleprof {line}\n{cell}", f"Cell In[{number}]")
    try:
        run = profile(**options)
        leave = run.__exit__
        run.__enter__()
    except UsageError as error:
        raise _Refusal(error) from None
    try:
        exec(body, shell.user_global_ns, local_names)
        return eval(last, shell.user_global_ns, local_names) if last else None
    finally:  # an interrupted cell is the one whose profile is wanted most
        try:
            leave()
        finally:
            display(run.profile)


def _parse(line: str) -> tuple[dict[str, Any], str]:
    options: dict[str, Any] = {}
    rest = line.strip()
    while rest.startswith(("--", "-o ")):
        word, rest = _next_word(rest)
        name, has_value, value = word.partition("=")
        name = "-o" if name == "--output" else name
        if word == "--memory":
            options["memory"] = True
            continue
        if name not in (*_VALUE_NAMES, "--rate") or not (has_value or rest):
            raise _Refusal(f"{word!r} is no option or lacks its value; the options are {_USAGE}")
        if not has_value:
            value, rest = _next_word(rest)
        if name == "--rate":
            options["rate"] = int(value) if re.fullmatch(r"\d{1,9}", value) else value
        else:
            keyword = "output" if name == "-o" else name[2:]
            options.setdefault(keyword, []).append(os.path.expanduser(value))
    return options, rest


def _next_word(text: str) -> tuple[str, str]:
    """The rest is Python, so only this word is read as a shell would."""
    stream = io.StringIO(text)
    words = shlex.shlex(stream, posix=True)
    words.whitespace_split, words.commenters = True, ""
    try:
        return words.get_token() or "", stream.read().strip()
    except ValueError as error:
        raise _Refusal(f"cannot read {text!r} ({error}); mend its quotes") from None


def _compile(shell: Any, text: str, file: str) -> tuple[Any, Any]:
    """The code, and apart from it a last expression, whose value the notebook shows."""
    source = shell.transform_cell(text)
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    tree = shell.transform_ast(shell.compile.ast_parse(source, filename=file))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    try:
        body = shell.compile(tree, file, "exec")
        return body, last and shell.compile(ast.Expression(last.value), file, "eval")
    except SyntaxError as error:
        if "async" not in error.msg and "await" not in error.msg:
            raise
    raise _Refusal("a magic cannot await; put the code under `with scaleprof.profile() as run:`")
