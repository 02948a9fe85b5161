"""The tree of a trace's calls: Python functions, annotations, operators and runtime calls."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scaleprof._trace.border import Border
from scaleprof._trace.tables import Kind, Label

ROOT = 0  # the node of a thread that is in no call
_MOST_NODES = 300_000  # then new calls count towards their callers

_PYTHON_CALL = re.compile(r"(.*)\((-?[0-9]{1,9})\): (.*)", re.DOTALL)
# Read as JSON, the Windows path `src\train.py` has a tab in it.
_MISREAD_BACKSLASHES = str.maketrans(
    {"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
)
_SYNCHRONIZING = re.compile(r"Synchronize|Memcpy(?!.*Async)")
_WAITING_BUILT_INS = {
    "sleep": re.compile(r"<built-in function sleep>"),
    "lock": re.compile(r"<built-in method acquire of "),
    "io": re.compile(r"<built-in (function select>|method (poll of select|recv\w* of \S*socket))"),
    "collective": re.compile(r"<built-in method wait of (PyCapsule|pybind11)"),
}
# A call that began before the tracing has no built-in above it.
_WAITING_FUNCTIONS = {("threading.py", "wait"): "lock", ("selectors.py", "select"): "io"}
_BACKWARD_CALL = "<built-in method run_backward "
_BACKWARD_WRAPPER = "autograd::engine::evaluate_function: "
_LOADER_WITH_WORKERS = "enumerate(DataLoader)#_MultiProcessing"


class Call(NamedTuple):
    """A frame. One that has no source is named `<name>` and has line 0."""

    file: str
    line: int
    function: str
    is_user_code: bool = False


class Node(NamedTuple):
    parent: int
    call: Call
    is_python: bool = False  # whether its own time is the interpreter's
    waits_for: str | None = None
    may_run_backward: bool = False  # its own time may be a wait for autograd's thread
    waits_for_backward: bool = False
    stands_for_function: bool = False
    has_user_code: bool = False  # in it or its callers
    in_operator: bool = False
    user_code_in_operator: bool = False  # as in a custom backward function or a hook
    in_loader: bool = False
    call_stack: str = ""


class CallTree:
    """A node comes after its parent."""

    def __init__(self, labels: list[Label], border: Border) -> None:
        self.kinds = np.array([label.kind for label in labels], np.int8)
        self.nodes = [Node(ROOT, Call("", 0, ""))]
        self._labels = labels
        self._border = border
        self._children: dict[tuple[int, int], int] = {}
        self._numbers: dict[Node, int] = {}
        self._calls: dict[str, Call] = {}

    def child(self, parent: int, label: int) -> int:
        if (node := self._children.get((parent, label))) is None:
            if len(self.nodes) >= _MOST_NODES:
                return parent
            node = self._children[parent, label] = self._new_child(parent, self._labels[label])
        return node

    def waiting_for_backward(self, node: int) -> int:
        """The same call in that state, if it can be in it."""
        call = self.nodes[node]
        return (
            self._number(call._replace(waits_for_backward=True)) if call.may_run_backward else node
        )

    def flags(self, name: str) -> NDArray[np.bool_]:
        """One of the nodes' fields, as a column."""
        return np.array([getattr(node, name) for node in self.nodes], bool)

    def _new_child(self, parent: int, label: Label) -> int:
        if label.kind == Kind.PYTHON:
            return self._python_node(parent, label.name, stands_for_function=True)
        above = self.nodes[parent]
        if label.call_stack and label.call_stack != above.call_stack:
            parent = self._node_of_call_stack(label.call_stack)
        has_user_code = self.nodes[parent].has_user_code
        is_annotation = label.kind <= Kind.ANNOTATION
        # With no line of the user's, the annotation or the outermost operator stands in for one.
        call = _sourceless(
            label.name.removeprefix(_BACKWARD_WRAPPER),
            is_user_code=not has_user_code and not above.in_operator,
        )
        in_loader = above.in_loader or label.name.startswith(_LOADER_WITH_WORKERS)
        waits_for = "loader" if in_loader and not above.in_loader else None
        if label.kind >= Kind.RUNTIME:
            does_wait = label.kind == Kind.BLOCKING_COPY or _SYNCHRONIZING.search(label.name)
            waits_for = "device" if does_wait else None
        node = Node(
            parent,
            call,
            is_python=is_annotation,
            may_run_backward=is_annotation and not waits_for,
            waits_for=waits_for,
            has_user_code=has_user_code,
            in_operator=above.in_operator or not is_annotation,
            user_code_in_operator=above.user_code_in_operator,
            in_loader=in_loader,
            call_stack=label.call_stack or above.call_stack,
        )
        return self._number(node)

    def _node_of_call_stack(self, call_stack: str) -> int:
        node = ROOT
        for name in reversed(call_stack.split(";")):
            if name.strip():
                node = self._python_node(node, name.strip(), stands_for_function=False)
        return node

    def _python_node(self, parent: int, name: str, stands_for_function: bool) -> int:
        above = self.nodes[parent]
        call = self._calls.get(name) or self._calls.setdefault(name, self._python_call(name))
        waits_for = _wait_of(call)
        node = Node(
            parent,
            call,
            is_python=not name.startswith("<built-in"),
            may_run_backward=name.startswith(_BACKWARD_CALL),
            waits_for="loader" if waits_for and above.in_loader else waits_for,
            stands_for_function=stands_for_function and call.line > 0,
            has_user_code=above.has_user_code or call.is_user_code,
            in_operator=above.in_operator,
            user_code_in_operator=above.user_code_in_operator
            or (above.in_operator and call.is_user_code),
            in_loader=above.in_loader,
        )
        return self._number(node)

    def _python_call(self, name: str) -> Call:
        if not (parts := _PYTHON_CALL.fullmatch(name)):
            return _sourceless(name)
        file = parts[1].translate(_MISREAD_BACKSLASHES)
        return Call(
            file, max(0, int(parts[2])), parts[3], self._border.is_user_code(file, parts[3])
        )

    def _number(self, node: Node) -> int:
        if (number := self._numbers.setdefault(node, len(self.nodes))) == len(self.nodes):
            self.nodes.append(node)
        return number


def _sourceless(name: str, is_user_code: bool = False) -> Call:
    file = name if name.startswith("<") and name.endswith(">") else f"<{name}>"
    return Call(file.replace("/", "|"), 0, name, is_user_code)  # reports shorten paths


def _wait_of(call: Call) -> str | None:
    if call.line:
        return _WAITING_FUNCTIONS.get((call.file, call.function))
    kinds = (kind for kind, pattern in _WAITING_BUILT_INS.items() if pattern.match(call.function))
    return next(kinds, None)
