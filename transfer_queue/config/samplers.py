"""Turning a sampler setting into a sampler, and a sampler back into something that can be sent or printed.

A user may give a sampler in five ways, and each is called a spec here: a built-in's name, a dotted path, a class,
an instance, or a mapping such as `{"name": "GRPOGroupNSampler", "n_samples_per_prompt": 8}`.
"""

import importlib
import inspect
from collections.abc import Mapping
from typing import Any

from transfer_queue import sampler as built_in
from transfer_queue.errors import ConfigError, InvalidRequest
from transfer_queue.sampler import BaseSampler
from transfer_queue.sampler.builtin import BuiltinSampler


def make_sampler(spec: Any) -> BaseSampler:
    """Returns the sampler that the spec stands for, or raises ConfigError."""
    arguments = {}
    sampler = spec
    if isinstance(spec, Mapping):
        arguments = dict(spec)
        sampler = arguments.pop("name", None)
    if isinstance(sampler, str):
        sampler = _look_up(sampler)
    if isinstance(sampler, type) and issubclass(sampler, BaseSampler):
        try:
            return sampler(**arguments)
        except (TypeError, InvalidRequest) as error:
            raise ConfigError(f"sampler {sampler.__name__}: {error}") from error
    if not isinstance(sampler, BaseSampler):
        raise ConfigError(f"a sampler must be a BaseSampler, its class or its name, not {spec!r}")
    return sampler


def _look_up(path: str) -> Any:
    """Finds a built-in sampler by its name, or a user's by its dotted path."""
    module_name, _, name = path.rpartition(".")
    try:
        if module_name:
            return getattr(importlib.import_module(module_name), name)
        return getattr(built_in, name)
    except (ImportError, AttributeError) as error:
        choices = ", ".join(choice for choice in built_in.__all__ if choice != "BaseSampler")
        raise ConfigError(f"Could not find sampler {path}: {error}. Built in are {choices}") from error


def written(value: Any) -> Any:
    """Returns a sampler, or its class, as a YAML file would give it. Any other value comes back as it is.

    Only a built-in keeps its arguments, since there is no telling where a user's sampler stores them.
    """
    sampler_class = value
    if not isinstance(value, type):
        sampler_class = type(value)
    if not issubclass(sampler_class, BaseSampler):
        return value

    name = sampler_class.__name__
    if getattr(built_in, name, None) is not sampler_class:
        return f"{sampler_class.__module__}.{sampler_class.__qualname__}"
    if isinstance(value, BuiltinSampler):
        parameters = inspect.signature(type(value)).parameters
        arguments = {parameter: getattr(value, parameter) for parameter in parameters}
        if arguments:
            return {"name": name, **arguments}
    return name
