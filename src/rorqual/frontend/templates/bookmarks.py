"""Lets a template's loops over the messages carry on from where the last turn left them.

A template is a program, and may render an early message differently once a later one exists. But it
can change nothing except its namespaces. So a loop repeats its passes exactly if the variables that
it names are the same, and its list has only grown. Any other loop runs from its start.
"""

import marshal
import secrets
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from operator import is_not
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.runtime import LoopContext, Macro
from jinja2.utils import Namespace

VARIABLE = f"bookmarks{secrets.token_hex(12)}"  # No template or caller can name it.

# What a pass can ask of `loop` and get the same answer in a longer list, unless it is the last.
_LASTING = frozenset(("index", "index0", "first", "last", "previtem", "nextitem"))
_MARSHAL = 2  # Later versions also write which objects are shared.


class Bookmark(NamedTuple):
    """A bookmark is a loop as it stood before its last pass."""

    inputs: bytes  # The variables that it names, as it found them.
    lists: Sequence[list[Any]]  # Its items, and the messages if it looks into them by index.
    text: str  # What it had written.
    namespaces: Mapping[str, dict[str, Any]]
    size: int


class Bookmarks:
    """These are the bookmarks that one rendering starts from, and those that it leaves."""

    def __init__(self, earlier: Mapping[int, Bookmark] | None = None) -> None:
        self.left: dict[int, Bookmark] = {}
        self.written: list[str] = []  # The template's output so far.
        self._earlier = earlier or {}

    def enter(self, number: int, variables: dict[str, Any], indexed: list[Any]) -> None:
        self.loop = _Loop(self, number, variables, indexed, self._earlier.get(number))


class _Loop:
    """One run of a loop. The template calls its methods."""

    def __init__(
        self,
        owner: Bookmarks,
        number: int,
        variables: dict[str, Any],
        indexed: list[Any],
        earlier: Bookmark | None,
    ) -> None:
        self._owner, self._number, self._earlier = owner, number, earlier
        self._variables, self._lists = variables, indexed
        self._namespaces = {n: _attributes(v) for n, v in variables.items() if type(v) is Namespace}
        self._inputs: bytes | None = None  # None if the loop can leave no bookmark.
        self._overlap: int | None = None

    def items(self, items: Any) -> Any:
        """Give the items that are still to be rendered, after one that sets `loop` right."""
        self._lists, self._start = [items, *self._lists], len(self._owner.written)
        if any(type(each) is not list for each in self._lists) or len(items) < 2:
            return items
        self._inputs = _spelled([self._variables | self._namespaces, list(self._namespaces)])
        self._last, earlier = len(items) - 1, self._earlier
        if not (earlier and earlier.inputs == self._inputs):
            return items
        if not all(map(_extends, self._lists, earlier.lists)):
            return items
        self._owner.written.append(earlier.text)
        for name, attributes in earlier.namespaces.items():
            self._namespaces[name].update(attributes)
        self._overlap = len(earlier.lists[0]) - 2
        return items[self._overlap :]

    def skips(self, loop: LoopContext) -> bool:
        """Begin a pass, and say whether it has been made already."""
        if self._overlap is not None:
            loop.index0, self._overlap = self._overlap, None
            return True
        if self._inputs and loop.index0 == self._last and (state := _spelled(self._namespaces)):
            text = "".join(self._owner.written[self._start :])
            namespaces = {name: dict(each) for name, each in self._namespaces.items()}
            size = text.__sizeof__() + len(self._inputs) + len(state)
            self._owner.left[self._number] = Bookmark(
                self._inputs, self._lists, text, namespaces, size
            )
        return False

    def index(self, index: Any) -> Any:
        """Note an index into the messages. Any but a plain one finds another in a longer list."""
        if self._inputs and not (type(index) is int and 0 <= index < len(self._lists[1])):
            self._inputs = None
        return index


def add_bookmarks(tree: nodes.Template, environment: jinja2.Environment) -> None:
    """Have a template's outermost loops use the `Bookmarks` in its variable `VARIABLE`."""
    macros = {macro.name: macro for macro in tree.find_all(nodes.Macro)}
    tests = (test for test in tree.find_all(nodes.Test) if test.name == "sameas")
    by_identity = any(not isinstance(each, nodes.Const) for test in tests for each in test.args)
    if by_identity or len(macros) < len(list(tree.find_all(nodes.Macro))):
        return  # Equal variables would not be enough.

    def enter(bookmarks: Bookmarks, number: int, named: dict[str, Any], indexed: list[Any]) -> None:
        for name, value in named.items():
            is_macro = type(value) is Macro and value.name == name
            is_global = name in environment.globals and value is environment.globals[name]
            if is_macro or is_global or type(value) is jinja2.Undefined:
                named[name] = type(value).__name__.encode()  # No template makes bytes.
        bookmarks.enter(number, named, indexed)

    environment.filters |= {
        f"{VARIABLE}enter": enter,
        f"{VARIABLE}items": lambda bookmarks, items: bookmarks.loop.items(items),
        f"{VARIABLE}skips": lambda bookmarks, loop: bookmarks.loop.skips(loop),
        f"{VARIABLE}index": lambda bookmarks, index: bookmarks.loop.index(index),
    }
    for number, (body, loop) in enumerate(list(_outermost_loops(tree.body))):
        if _can_resume(loop):
            place = next(place for place, node in enumerate(body) if node is loop)
            body.insert(place, _rewrite(loop, number, macros))
    tree.set_lineno(1).set_environment(environment)


def _rewrite(loop: nodes.For, number: int, macros: Mapping[str, nodes.Macro]) -> nodes.Node:
    """Make a loop call a `_Loop`, and give the statement that enters that."""
    lookups = [
        each
        for each in _within(loop.body, nodes.Getitem)
        if each.node == _name("messages") and not isinstance(each.arg, nodes.Slice)
    ]
    indexed = {id(each.node) for each in lookups}
    names, unread = set[str](), list(loop.body)
    while unread:  # A macro reads the template's variables too.
        found = _within([unread.pop()], (nodes.Name, nodes.NSRef))
        new = {each.name for each in found if id(each) not in indexed} - names
        names |= new
        unread += [macros[name] for name in new if name in macros]
    for each in lookups:
        each.arg = _call("index", each.arg)
    loop.iter = _call("items", loop.iter)
    loop.body.insert(0, nodes.If(_call("skips", _name("loop")), [nodes.Continue()], [], []))
    named = nodes.Dict([nodes.Pair(nodes.Const(n), _name(n)) for n in sorted(names - {"loop"})])
    lists = nodes.List([_name("messages")] if lookups else [])
    # In a scope of its own, naming a variable cannot change where others look it up.
    return nodes.Scope([nodes.ExprStmt(_call("enter", nodes.Const(number), named, lists))])


def _outermost_loops(body: list[nodes.Node]) -> Iterator[tuple[list[nodes.Node], nodes.For]]:
    """Give the loops that write straight to the output, each with the list that holds it."""
    for node in body:
        if isinstance(node, nodes.For):
            yield body, node
        elif isinstance(node, nodes.If):
            for branch in (node.body, node.elif_, node.else_):
                yield from _outermost_loops(branch)  # type: ignore[arg-type]


def _can_resume(loop: nodes.For) -> bool:
    asked = [each.attr for each in _within(loop.body, nodes.Getattr) if each.node == _name("loop")]
    uses = sum(each.name == "loop" for each in _within(loop.body, nodes.Name))
    is_plain = not (loop.test or loop.else_ or loop.recursive)
    return is_plain and len(asked) == uses and _LASTING.issuperset(asked)


def _within(body: list[nodes.Node], kind: Any) -> list[Any]:
    return list(nodes.Scope(body).find_all(kind))


def _name(name: str) -> nodes.Name:
    return nodes.Name(name, "load")


def _call(method: str, *arguments: Any) -> nodes.Filter:
    """Make a call as a filter, which is spared the sandbox's slow checks."""
    return nodes.Filter(_name(VARIABLE), VARIABLE + method, list(arguments), [], None, None)


def _attributes(namespace: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = namespace._Namespace__attrs
    return attributes


def _spelled(value: Any) -> bytes | None:
    """Spell plain data. Unlike `==`, this tells 1 from 1.0, and one order of keys from another."""
    try:
        return marshal.dumps(value, _MARSHAL)
    except ValueError:
        return None


def _extends(new: list[Any], old: list[Any]) -> bool:
    others = list(map(is_not, new, old))  # Most are the very objects of the last turn.
    spelled = _spelled(list(compress(new, others)))
    is_alike = spelled is not None and spelled == _spelled(list(compress(old, others)))
    return is_alike and len(new) >= len(old)
