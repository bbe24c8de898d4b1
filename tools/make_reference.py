"""Writes docs/reference.md from the docstrings. Run it as `python -m tools.make_reference`."""

import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from types import ModuleType

import tf_sparse_ops as tso

PAGE = pathlib.Path(__file__).parent.parent / "docs/reference.md"
HEAD = """\
# Reference

Every public name, with its arguments. A class also has the methods of the Keras or TensorFlow class
that it derives from. The examples assume
`import keras, numpy as np, tensorflow as tf, tf_sparse_ops as tso`.

This page is made from the docstrings by `python -m tools.make_reference`.
"""


def signature(name: str, function: object) -> str:
    """How to call `function`, without type annotations."""
    parameters = [
        one.replace(annotation=one.empty)
        for one in inspect.signature(function).parameters.values()
        if one.name != "self"
    ]
    line = f"{name}{inspect.Signature(parameters)}"
    return "```py\n" + textwrap.fill(line, 100, subsequent_indent="    ") + "\n```"


def markdown(docstring: str) -> Iterator[str]:
    """The paragraphs of a docstring in Google's style."""
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif title in ("Args", "Attributes", "Raises"):
            items = re.sub(r"^ {4}(\S+): ", r"- `\1`: ", body, flags=re.MULTILINE)
            yield f"{title}:\n\n" + re.sub(r"\n +", "\n  ", items)
        elif title == "Returns":
            yield "Returns: " + textwrap.dedent(body)
        else:
            yield paragraph


def own_members(cls: type) -> Iterator[tuple[str, object]]:
    """The public methods and properties that `cls` adds to its stock bases, and a layer's call."""
    stock = [base for base in cls.__mro__ if not base.__module__.startswith(tso.__name__)]
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        is_new = name == "call" or not any(hasattr(base, name) for base in stock)
        if is_new and name[0] != "_" and (callable(member) or isinstance(member, property)):
            yield name, member


def entries(module: ModuleType, first_owners: dict[object, str]) -> Iterator[str]:
    """The paragraphs for a module. A method that classes share is shown at the first of them."""
    prefix = module.__name__.replace(tso.__name__, "tso")
    yield from (f"## `{prefix}`", inspect.getdoc(module))
    for name in module.__all__:
        public = getattr(module, name)
        if not callable(public):
            continue
        yield f"### `{prefix}.{name}`"
        if not (inspect.isclass(public) and issubclass(public, Warning)):
            is_wrapped = inspect.isclass(public) and type(public).__call__ is not type.__call__
            yield signature(name, public.__init__ if is_wrapped else public)
        yield from markdown(inspect.getdoc(public))
        shared = []
        for member_name, member in own_members(public) if inspect.isclass(public) else ():
            if (owner := first_owners.setdefault(member, name)) != name:
                anchor = f"{owner}{member_name}".lower()
                shared.append(f"[`{member_name}`](#{anchor})")
                continue
            yield f"#### `{name}.{member_name}`"
            if callable(member):
                yield signature(member_name, member)
            yield from markdown(inspect.getdoc(member) or "")
        if shared:
            yield f"It also has {' and '.join(shared)}."


def raw_ops() -> Iterator[str]:
    """A line for each op."""
    yield "## `tso.raw_ops`"
    yield "[Ops](ops.md) explains the arguments, and `help` shows each op's formula."
    lines = ["| Op | Arguments | Does |", "|---|---|---|"]
    for name in tso.raw_ops.__all__:
        op = getattr(tso.raw_ops, name)
        arguments = " ".join(inspect.signature(op).parameters)
        summary = " ".join(inspect.getdoc(op).partition("\n\n")[0].split()).replace("|", r"\|")
        lines.append(f"| `{name}` | `{arguments}` | {summary} |")
    yield "\n".join(lines)


def page() -> str:
    """The text of the page."""
    first_owners: dict[object, str] = {}
    modules = (tso, tso.optimizers, tso.layers, tso.callbacks, tso.distribute, tso.compat)
    paragraphs = [one for module in modules for one in entries(module, first_owners)]
    return "\n\n".join([HEAD.strip(), *filter(None, paragraphs), *raw_ops()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
