"""Writes reference.md from the docstrings of the public interface. Run it with `make reference`."""

import argparse
import inspect
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import optax_ext
import optax_ext.flax
import optax_ext.interop

PAGE = Path(__file__).with_name("reference.md")
HEAD = """# API reference

This page lists the whole public interface. `make reference` writes it from the docstrings.
`optax_ext.__version__` is the installed version, and `optax_ext.states` has the types of
[the state format](state.md).
"""


def signature(name: str, member: Any) -> str:
    parameters = [x for x in inspect.signature(member).parameters.values() if x.name != "self"]
    bare = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
    return "```text\n" + textwrap.fill(f"{name}{bare}", 96, subsequent_indent="    ") + "\n```"


def markdown(docstring: str) -> str:
    prose, *rest = re.split(r"^(Args|Attributes|Returns|Examples):\n", docstring, flags=re.M)
    parts = [re.sub(r"::$", ":", prose.strip(), flags=re.M)]
    for title, indented in zip(rest[::2], rest[1::2], strict=True):
        text = textwrap.dedent(indented).strip()
        if title == "Examples":
            parts.append(f"```pycon\n{text}\n```")
        elif title == "Returns":
            parts.append(f"**Returns:** {text}")
        else:
            parts.append(
                re.sub(r"^([*\w]+): ", r"- `\1`: ", text.replace("\n    ", "\n  "), flags=re.M)
            )
    return "\n\n".join(parts)


def section(name: str, member: Any, level: str = "##") -> str:
    is_flax_class = inspect.isclass(member) and member.__module__ == "optax_ext.flax"
    call = [] if is_flax_class else [signature(name.rpartition(".")[2], member)]
    methods = [
        section(f"{member.__name__}.{own}", method, "###")
        for own, method in vars(member).items()
        if is_flax_class
        and inspect.isfunction(method)
        and own.startswith(("update", "apply", "value"))
    ]
    return "\n\n".join([f"{level} `{name}`", *call, markdown(inspect.getdoc(member)), *methods])


def page() -> str:
    sections = [
        section(f"{module.__name__}.{name}", getattr(module, name))
        for module in (optax_ext, optax_ext.flax, optax_ext.interop)
        for name in module.__all__
        if callable(getattr(module, name))
    ]
    return HEAD + "\n" + "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is not current")
    if parser.parse_args().check:
        sys.exit(PAGE.read_text() != page())
    PAGE.write_text(page())
