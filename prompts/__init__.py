"""The templates of the text sent to a model. A missing variable is an error."""

import tomllib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jinja2 import Template


def render_prompt(template: str, /, **values: object) -> str:
    """`template` is FILE.KEY: "loop.wind_down" is the key wind_down in loop.toml."""
    return _compile_template(template).render(values).strip()


@cache
def load_table(file: str) -> dict[str, Any]:
    return tomllib.loads(read_prompt_file(f"{file}.toml"))


def read_prompt_file(file: str) -> str:
    return Path(__file__).with_name(file).read_text("utf-8")


@cache
def _compile_template(name: str) -> "Template":
    from jinja2 import StrictUndefined, Template

    file, key = name.split(".")
    template: Template = Template(
        load_table(file)[key], undefined=StrictUndefined, trim_blocks=True
    )
    return template
