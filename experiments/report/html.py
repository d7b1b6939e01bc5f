"""Self-contained pages, in which all text is escaped."""

import base64
import importlib.resources
from typing import Any

import jinja2


def render(package: str, template: str, **values: Any) -> str:
  source = importlib.resources.files(package).joinpath(template).read_text("utf-8")
  environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
  environment.filters["percent"] = "{:.1%}".format
  return environment.from_string(source).render(values)


def data_url(media_type: str, data: bytes) -> str:
  return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
