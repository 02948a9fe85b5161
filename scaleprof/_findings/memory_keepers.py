"""Tells from its source whether a line can be the one whose memory piles up.

An allocator reuses what was freed. So a line that keeps its objects gets the pages of another
line's temporaries, and resident memory grows on that other line, which needs fresh ones.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator

from scaleprof._activity import LineKey
from scaleprof._findings.loops import syntax_tree
from scaleprof._model import Profile

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_STORING_CALLS = frozenset(
    {"add", "append", "appendleft", "extend", "extendleft", "heappush", "insert", "insort"}
    | {"put", "put_nowait", "setattr", "setdefault", "update"}
)


def keepers_instead_of(profile: Profile, line: LineKey) -> list[LineKey]:
    """If the line makes only temporaries, the user's lines that store something: those in its
    own function, nearest first, and then those in other functions that were seen to run."""
    file, number = line
    for scope in _scopes(profile.sources.get(file, "")):
        statement = next((each for each in scope if _covers(each, number)), None)
        if statement is None:
            continue
        if _may_keep(statement, scope):
            return []
        near = [each for each in scope if _stores(each)]
        near.sort(key=lambda each: abs(each.lineno - number))
        return list(dict.fromkeys([*((file, each.lineno) for each in near), *_that_ran(profile)]))
    return []


def _that_ran(profile: Profile) -> Iterator[LineKey]:
    ran = {(line.file, line.line) for line in profile.lines}
    for file, source in profile.sources.items():
        for scope in _scopes(source):
            if any((file, each.lineno) in ran for each in scope):
                yield from ((file, each.lineno) for each in scope if _stores(each))


def _scopes(source: str) -> list[list[ast.stmt]]:
    """The statements of the module and of each function and class, without those of inner ones."""
    tree = syntax_tree(source)
    scopes = []
    for owner in (tree, *(node for node in ast.walk(tree) if isinstance(node, _SCOPES))):
        statements: list[ast.stmt] = []
        pending: list[ast.AST] = list(owner.body)
        while pending:
            node = pending.pop()
            if isinstance(node, ast.stmt) and not isinstance(node, _SCOPES):
                statements.append(node)
            if not isinstance(node, (*_SCOPES, ast.expr)):
                pending += ast.iter_child_nodes(node)
        scopes.append(statements)
    return scopes


def _own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """Of a compound statement, only its heading."""
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, (ast.expr, ast.withitem)):
            yield from ast.walk(child)


def _covers(statement: ast.stmt, number: int) -> bool:
    ends = (getattr(node, "end_lineno", None) or 0 for node in _own_nodes(statement))
    return statement.lineno <= number and number <= max([statement.lineno, *ends])


def _names(statement: ast.stmt, context: type[ast.expr_context]) -> set[str]:
    nodes = _own_nodes(statement)
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def _stored_values(statement: ast.stmt) -> list[ast.expr]:
    """What it puts into a container or an object."""
    values: list[ast.expr] = []
    for node in _own_nodes(statement):
        if isinstance(node, ast.Call):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if name in _STORING_CALLS:
                values += [*node.args, *(keyword.value for keyword in node.keywords)]
        elif isinstance(node, (ast.Subscript, ast.Attribute)) and isinstance(node.ctx, ast.Store):
            values += filter(None, [getattr(statement, "value", None)])
    if isinstance(statement, ast.AugAssign):
        values.append(statement.value)
    return [value for value in values if not isinstance(value, ast.Constant)]


def _stores(statement: ast.stmt) -> bool:
    """Not `total += amount`, which seldom keeps anything."""
    return not isinstance(statement, ast.AugAssign) and bool(_stored_values(statement))


def _hands_on(statement: ast.stmt) -> bool:
    yields = any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in _own_nodes(statement))
    # As in `text = text + word`.
    builds_on_itself = _bound_names(statement) & _names(statement, ast.Load)
    returns = isinstance(statement, ast.Return)
    return yields or returns or bool(builds_on_itself or _stored_values(statement))


def _may_keep(statement: ast.stmt, scope: list[ast.stmt]) -> bool:
    """Whether it stores, returns or yields, or names a value that goes into one that is."""
    users: defaultdict[str, list[ast.stmt]] = defaultdict(list)
    for each in scope:
        for name in _names(each, ast.Load):
            users[name].append(each)
    pending = [statement]
    while pending:
        if _hands_on(each := pending.pop()):
            return True
        for name in _bound_names(each):
            pending += users.pop(name, [])
    return False


def _bound_names(statement: ast.stmt) -> set[str]:
    """Not the variables of its comprehensions, which end with them."""
    loops = (node for node in _own_nodes(statement) if isinstance(node, ast.comprehension))
    inner = {n.id for loop in loops for n in ast.walk(loop.target) if isinstance(n, ast.Name)}
    return _names(statement, ast.Store) - inner
