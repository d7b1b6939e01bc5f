"""Pages, in which all text is escaped."""

import base64
from typing import Any

import jinja2


def render(package: str, template: str, **values: Any) -> str:
  """The template may build on those of this package."""
  loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name, "") for name in (package, __package__)])
  environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
  environment.filters["percent"] = "{:.1%}".format
  return environment.get_template(template).render(values)


def data_url(media_type: str, data: bytes) -> str:
  return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
