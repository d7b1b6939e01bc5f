"""Fingerprints of what a user hands to a trainer: functions, objects, optimizers and episodes.

A fingerprint lists everything that a value depends on, each under the path that leads to it:

    focal_loss                    code #5d41402abc4b2a76
    focal_loss.GAMMA              2.0
    focal_loss.helpers.weight_of  code #7d793037a0760186

It follows the code that is loaded, and reads no file. So it is the same in another process, in a
notebook, after a file has moved, and after an edit to a comment or to code that is never reached.
"""

import argparse
import dataclasses
import dis
import enum
import functools
import hashlib
import numbers
import os
import re
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mvot_jax.api import Model
from mvot_jax.episode import Episode, Image, Latent, Part
from mvot_jax.task import Problem

Fingerprint = dict[str, str]
# These prefixes mark entries that depend on the version of Python, and on that of a library.
CODE, LIBRARY = "code ", "library "

_Children = Iterable[tuple[str, Any]]

_MOST_LISTED = 16  # A larger collection gets one digest for all of its items.
_MOST_DEPTH = 64
_MOST_MAPPED = 4096  # About this many numbers are read from an array that is mapped from a file.
_NEVER_A_USERS = frozenset({"mvot_jax", "jax", "jaxlib", "optax", *sys.stdlib_module_names})
# The compiler emits these or not, depending on line breaks and on where a module was imported.
_IGNORED_OPERATIONS = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN")
# One of these counts as a whole, even if the code reads only one of its attributes.
_READ_WHOLE = (Model, Episode, Problem, np.ndarray, jax.Array)
_MISSING = object()


class Fingerprinter:
  """A maker of fingerprints, which caches the digests of large immutable values."""

  def __init__(self) -> None:
    self._known: dict[int, tuple[object, str]] = {}

  def forget_episodes(self) -> None:
    """Lets go of the episodes and problems that it has read, so that their memory is freed."""
    self._known = {key: x for key, x in self._known.items() if isinstance(x[0], jax.Array)}

  def take(self, name: str, value: object) -> Fingerprint:
    """Returns the fingerprint of `value`, with paths that start with `name`."""
    # The value's own package counts as the user's even if it is installed.
    package = _module_name(getattr(value, "func", value)).partition(".")[0]
    return dict(_Walk(package, self._known).entries(name, value, 0))


class _Walk:
  """One walk through all of a user's code, and through the settings that a library's code holds."""

  def __init__(self, package: str, known: dict[int, tuple[object, str]]):
    self._package, self._known = package, known
    self._visited: dict[int, tuple[object, str]] = {}

  def entries(self, path: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    """Yields the path and the entry of a value, and of all the values that it leads to."""
    if (text := self._leaf_entry(value)) is not None:
      yield path, text
      return
    if id(value) in self._visited:
      yield path, self._visited[id(value)][1]
      return
    text, children = self._expand(value)
    self._visited[id(value)] = value, text
    below = list[tuple[str, str]]()
    if depth < _MOST_DEPTH:
      for name, child in children:
        below += self.entries(path + name, child, depth + 1)
    if isinstance(value, list | tuple | dict) and len(value) > _MOST_LISTED:
      text = _digest(text, [(name.removeprefix(path), entry) for name, entry in below])
      below = []
      self._visited[id(value)] = value, text
    if isinstance(value, tuple):  # The compiler may or may not make equal tuples one object.
      self._visited.pop(id(value), None)
    yield from [(path, text), *below]

  def _leaf_entry(self, value: Any) -> str | None:
    """Returns the entry of a leaf value, or None if the value has children to walk."""
    if isinstance(value, enum.Enum):
      return _digest(value.name)
    if isinstance(value, np.generic):
      value = value.item()
    if value is None or isinstance(value, numbers.Number | range):
      return repr(value)
    if isinstance(value, os.PathLike):
      value = os.fspath(value)
    if isinstance(value, str) and re.fullmatch(r"(/[^/\n]+){2,}/?", value):
      return _path_entry(value)
    if isinstance(value, str | bytes):
      return _digest(value)  # It may be a secret, such as the key of a reward's server.
    if isinstance(value, re.Pattern):
      return _digest(value.pattern, value.flags)
    if isinstance(value, set | frozenset):
      return _digest(sorted(self._leaf_entry(item) or self._key_entry(item) for item in value))
    if isinstance(value, np.ndarray):
      return _digest_array(value)
    if isinstance(value, Model):
      return value.fingerprint
    if isinstance(value, jax.Array | Episode | Problem):
      if id(value) not in self._known:
        self._known[id(value)] = value, _digest_immutable(value)
      return self._known[id(value)][1]
    return None

  def _key_entry(self, key: object) -> str:
    """Returns one digest of everything that a dictionary's key or a set's item leads to."""
    return _digest(list(_Walk(self._package, self._known).entries("", key, 0)))

  def _expand(self, value: Any) -> tuple[str, _Children]:
    """Returns a value's own entry, and the values that it leads to."""
    if isinstance(value, types.FunctionType):
      return self._expand_function(value)
    if isinstance(value, types.MethodType):
      return "a method", [("()", value.__func__), (".self", value.__self__)]
    if isinstance(value, functools.partial):
      bound = [*enumerate(value.args), *sorted(value.keywords.items())]
      if isinstance(value, jax.tree_util.Partial) and _is_from_mvot(value.func):
        # Our losses bind arrays computed from the model, which differ by device in their rounding.
        bound = []
      return "a partial", [("()", value.func), *((f".{name}", x) for name, x in bound)]
    if isinstance(value, property | functools.cached_property):
      return "a property", [("()", value.fget if isinstance(value, property) else value.func)]
    if isinstance(value, types.ModuleType):
      return "a module", _members(value) if self._is_users_module(value.__name__) else ()
    if isinstance(value, type):
      return self._name_entry(value.__name__, value.__module__), self._class_children(value)
    if isinstance(value, dict):
      items = {self._key_label(key): item for key, item in value.items()}
      return _digest(sorted(items)), [(f"[{key}]", items[key]) for key in sorted(items)]
    if isinstance(value, list | tuple):
      fields = [f".{name}" for name in getattr(value, "_fields", ())]
      names = fields or [f"[{index}]" for index in range(len(value))]
      return f"{len(value)} items", zip(names, value, strict=True)
    # Callables such as `max` and `np.exp` have a name of their own.
    name = _safe_getattr(value, "__name__") if callable(value) else None
    if not isinstance(name, str):
      name = type(value).__name__
    return self._name_entry(name, type(value).__module__), self._instance_children(value)

  def _name_entry(self, name: str, module: str) -> str:
    """Returns the digest of a name, which is marked if it is a library's."""
    return _digest(name) if self._is_users_module(module) else LIBRARY + _digest(name)

  def _key_label(self, key: object) -> str:
    """Returns how a dictionary's key is written in a path."""
    return key if isinstance(key, str) and key.isidentifier() else self._key_entry(key)

  def _expand_function(self, function: types.FunctionType) -> tuple[str, _Children]:
    """Returns a function's entry, and what it reads. A library's is known by name and closure."""
    code, enclosed = function.__code__, _closure_values(function)
    if self._is_users_module(function.__globals__.get("__name__", "")):
      arguments = reversed(code.co_varnames[: code.co_argcount])
      defaults = dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
      defaults |= function.__kwdefaults__ or {}
      used = _outside_values(code, function.__globals__, enclosed)
      used |= {f"({name})": value for name, value in defaults.items()}
      return CODE + _digest_code(code), used.items()
    text = LIBRARY + _digest(function.__name__, code.co_qualname)
    if hasattr(function, "__wrapped__"):
      return text, [("()", function.__wrapped__)]
    if _is_from_mvot(function):
      enclosed = {name: x for name, x in enclosed.items() if isinstance(x, numbers.Number)}
    return text, [(f".{name}", value) for name, value in enclosed.items()]

  def _class_children(self, kind: type) -> _Children:
    """Returns the members of a class, and those of its bases that are the user's."""
    members: dict[str, Any] = {}
    for base in kind.__mro__:
      if self._is_users_module(base.__module__):
        for name, member in _members(base):
          members[f".{base.__name__}{name}" if name in members else name] = member
    return members.items()

  def _instance_children(self, value: Any) -> _Children:
    """Returns the values that an object holds, as far as they can decide a run."""
    module = type(value).__module__
    if self._is_users_module(module):
      slots = (name for base in type(value).__mro__ for name in getattr(base, "__slots__", ()))
      held = [(f".{name}", getattr(value, name, None)) for name in slots]
      return [(".class", type(value)), *held, *_members(value)]
    if dataclasses.is_dataclass(value):
      names = [field.name for field in dataclasses.fields(value) if field.compare]
      return [(f".{name}", getattr(value, name, None)) for name in names]
    if isinstance(value, types.SimpleNamespace | argparse.Namespace) or module.startswith("optax"):
      return _members(value)
    wrapped = _safe_getattr(value, "__wrapped__")
    if wrapped is not None:  # The value is a wrapper, such as jax.jit or a cache.
      return [("()", wrapped)]
    if not jax.tree_util.all_leaves([value]):  # The value is a pytree, such as `params`.
      return [("()", jax.tree.leaves(value))]
    if _is_from_mvot(type(value)):  # It may hold a user's object, as a task holds a simulator.
      return [(name, x) for name, x in _members(value) if self._is_users_module(type(x).__module__)]
    return ()

  def _is_users_module(self, module: str) -> bool:
    """Returns whether a module is the user's own code, and not an installed library."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    if package in _NEVER_A_USERS:  # A user's file may have a name such as code.py.
      is_shadowed = bool(file) and not file.startswith(os.path.dirname(os.__file__))
      return package in sys.stdlib_module_names and is_shadowed and file.endswith(".py")
    return package in ("__main__", self._package) or not is_installed


def _module_name(value: object) -> str:
  return str(_safe_getattr(value, "__module__") or "")


def _is_from_mvot(value: object) -> bool:
  return _module_name(value).startswith("mvot_jax.")


def _safe_getattr(value: object, name: str, default: object = None) -> Any:
  """Returns the attribute, or `default`. Looking it up may run any code of the object's."""
  try:
    return getattr(value, name)
  except Exception:
    return default


def _members(value: object) -> list[tuple[str, Any]]:
  """Returns what a module, a class or an instance holds, without Python's own bookkeeping."""
  return [
    (f".{name}", member)
    for name, member in sorted(getattr(value, "__dict__", {}).items())
    if not name.startswith("__") or isinstance(member, types.FunctionType)
  ]


def _closure_values(function: types.FunctionType) -> dict[str, Any]:
  cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
  return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
  """Returns the bytecode, without the operations that depend on the source's formatting."""
  return [x for x in dis.get_instructions(code) if x.opname not in _IGNORED_OPERATIONS]


def _nested_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
  """Yields the code, and that of the functions and comprehensions within it."""
  yield code
  for constant in code.co_consts:
    if isinstance(constant, types.CodeType):
      yield from _nested_code_objects(constant)


def _digest_code(code: types.CodeType) -> str:
  """Returns a digest of the instructions, which hold no file name, line number or comment."""
  instructions = _instructions(code)
  offsets = [x.offset for x in instructions]
  listed = []
  for each in instructions:
    # `argval` lacks the names of a call's keywords in Python 3.11.
    argument = code.co_consts[each.arg or 0] if each.opcode in dis.hasconst else each.argval
    if each.opcode in dis.hasjrel:
      argument = int(np.searchsorted(offsets, argument))
    elif isinstance(argument, types.CodeType):
      argument = _digest_code(argument)
    elif isinstance(argument, frozenset):
      argument = sorted(map(repr, argument))
    listed.append((each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument))
  return _digest(code.co_varnames[: code.co_argcount], listed)


def _outside_values(
  code: types.CodeType, module: Mapping[str, Any], enclosed: Mapping[str, Any]
) -> dict[str, Any]:
  """Returns what the code reads from outside itself, other than variables that it assigns."""
  bodies = [_instructions(each) for each in _nested_code_objects(code)]
  stores = ("STORE_GLOBAL", "STORE_DEREF")
  assigned = {x.argval for body in bodies for x in body if x.opname in stores}
  scopes = {"LOAD_GLOBAL": module, "LOAD_NAME": module, "LOAD_DEREF": enclosed}
  used = {}
  for body in bodies:
    for index, each in enumerate(body):
      scope, name = scopes.get(each.opname), each.argval
      if scope and name in scope and name not in assigned and not name.startswith("__"):
        path, value = _follow_lookups(f".{name}", scope[name], body[index + 1 :])
        used[path] = value
  return used


def _follow_lookups(path: str, value: Any, following: Sequence[dis.Instruction]) -> tuple[str, Any]:
  """Returns the path and the value of `args.gamma` or `config["gamma"]`, so the rest may change."""
  if following and following[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
    name = following[0].argval
    member = _MISSING if isinstance(value, _READ_WHOLE) else _safe_getattr(value, name, _MISSING)
    if member is not _MISSING and not isinstance(member, types.BuiltinMethodType):
      return _follow_lookups(f"{path}.{name}", member, following[1:])
  if len(following) > 1 and isinstance(value, dict) and following[0].opname == "LOAD_CONST":
    key = following[0].argval
    is_lookup = following[1].opname == "BINARY_SUBSCR" or following[1].argrepr == "[]"
    if is_lookup and isinstance(key, str) and key in value:
      return _follow_lookups(f"{path}[{key}]", value[key], following[2:])
  return path, value


def _digest_immutable(value: jax.Array | Episode | Problem) -> str:
  """Returns the digest of an episode, a problem or a JAX array."""
  if isinstance(value, Episode):
    extras = [(name, _digest_array(value.extras[name])) for name in sorted(value.extras)]
    return _digest(
      value.prompt_length, value.actions, extras, list(map(_part_contents, value.parts))
    )
  if isinstance(value, Problem):
    texts = value.task, value.key, value.actions, value.step_words, value.captions, value.answer
    if value.episode:
      return _digest(texts, value.mission, _digest_immutable(value.episode))
    return _digest(texts, value.mission, list(map(_digest_array, value.frames[:1])))
  if value.is_deleted() or not value.is_fully_addressable:
    return _digest(value.shape)
  is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
  return _digest_array(np.asarray(jax.random.key_data(value) if is_key else value))


def _part_contents(part: Part) -> tuple[object, ...]:
  """Returns the values that set one part of an episode apart from others."""
  if isinstance(part, Latent):
    return part.generated, _digest_array(part.vectors)
  if not isinstance(part, Image):
    return part.generated, part.text
  content = part.pixels if part.codes is None and part.source else part.codes
  return part.generated, part.caption, False if content is None else _digest_array(content)


def _path_entry(path: str) -> str:
  """Returns the entry of a path. Only a data file's base name counts, so that files may move."""
  is_data = os.path.splitext(path)[1] not in ("", ".py") and not os.path.isdir(path)
  return _digest(os.path.basename(path)) if is_data else "a path"


def _digest_array(array: np.ndarray) -> str:
  if array.dtype.hasobject:  # Its bytes are addresses.
    return _digest(array.shape)
  if isinstance(array, np.memmap) and array.size > _MOST_MAPPED:  # It need not fit in memory.
    return _digest(
      array.shape, _digest_array(np.asarray(array).flat[:: array.size // _MOST_MAPPED])
    )
  return _digest(array.shape, array.dtype.str, zlib.crc32(array.tobytes()))


def _digest(*parts: object) -> str:
  return "#" + hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
