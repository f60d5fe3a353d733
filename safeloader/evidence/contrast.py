"""What sets failing samples apart: graft a sound sample's field onto one, and see whether that cures it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from .copies import rebuilt_tuple, with_attributes
from .misfit import ABSENT, Misfit, aspect_between, grouped
from .structure import attribute_step, attributes_of, container_family, key_step
from .values import Value, describe

Keys = tuple[Any, ...]
Cures = Callable[[Any, Any], bool]

_MOST_PARTS = 40
_MOST_EXPLAINED = 10
_DEEPEST = 8
_NOTHING = object()


class _Part(NamedTuple):
    field: str
    keys: Keys


def explain_difference(
    samples: Sequence[Any], odd: list[int], sound: list[int], cures: Cures, alone: bool
) -> tuple[Misfit, ...]:
    """`cures(mended, model)` says whether an odd sample, so mended, now passes."""
    by_part: dict[_Part | None, list[int]] = {}
    part = None
    for number, position in enumerate(odd):
        if sound and number < (_MOST_EXPLAINED if alone else 1):
            part = _faulty_part(samples[position], samples[sound[0]], cures)
        by_part.setdefault(part, []).append(position)
    return tuple(_misfit(samples, part, positions, sound, alone) for part, positions in by_part.items())


def _misfit(samples: Sequence[Any], part: _Part | None, odd: list[int], sound: list[int], alone: bool) -> Misfit:
    values = {position: _value_at(samples[position], part.keys if part else ()) for position in sorted(odd + sound)}
    aspect = aspect_between(values[odd[0]], values[sound[0]]) if part else "unknown"
    if aspect == "dtype" and values[odd[0]].outline in {values[position].outline for position in sound}:
        aspect = None
    groups = grouped(values, tuple(odd), by_content=aspect is None)
    return Misfit(part and part.field, aspect or "value", groups, tuple(odd), alone)


def _faulty_part(sample: Any, model: Any, cures: Cures) -> _Part | None:
    """The narrowest part whose graft cures. Where it takes several, the first that looks different."""
    found = _Part("sample", ())
    for _ in range(_DEEPEST):
        parts = _comparable_parts(_at(sample, found.keys), _at(model, found.keys))
        options = [_Part(found.field + step, (*found.keys, key)) for key, step in parts.items()]
        unlike = [part for part in options if aspect_between(_value_at(sample, part.keys), _value_at(model, part.keys))]
        tried = (part for part in dict.fromkeys(unlike + options) if _graft_cures(sample, model, part.keys, cures))
        narrower = next(tried, None) or _needed_part(sample, model, unlike, cures)
        if narrower is None:
            return None if options and not found.keys else found
        found = narrower
    return found


def _needed_part(sample: Any, model: Any, unlike: list[_Part], cures: Cures) -> _Part | None:
    """The other way round: the part that makes a sound sample fail."""
    return next((part for part in unlike if not _graft_cures(model, sample, part.keys, cures, beside=model)), None)


def _graft_cures(sample: Any, donor: Any, keys: Keys, cures: Cures, beside: Any = _NOTHING) -> bool:
    try:
        mended = _replaced(sample, keys, _at(donor, keys))
    except Exception:
        return False  # a container that cannot be rebuilt
    return cures(mended, donor if beside is _NOTHING else beside)


def _comparable_parts(value: Any, model: Any) -> dict[Any, str]:
    family = container_family(value)
    if family != container_family(model):
        return {}
    if family == "mapping":
        return {key: key_step(key) for key in [*islice(model, _MOST_PARTS), *islice(value, _MOST_PARTS)]}
    if family == "record":
        return {name: attribute_step(name) for name in islice(attributes_of(model) | attributes_of(value), _MOST_PARTS)}
    if family == "sequence" and len(value) == len(model) <= _MOST_PARTS:
        names = getattr(value, "_fields", None)
        return {number: attribute_step(names[number]) if names else f"[{number}]" for number in range(len(value))}
    return {}


def _at(value: Any, keys: Keys) -> Any:
    for key in keys:
        family = container_family(value)
        if family == "sequence":
            value = value[key] if isinstance(key, int) and key < len(value) else _NOTHING
        else:
            parts = value if family == "mapping" else attributes_of(value)
            value = parts[key] if key in parts else _NOTHING  # noqa: SIM401 (a defaultdict must not grow)
    return value


def _value_at(sample: Any, keys: Keys) -> Value:
    value = _at(sample, keys)
    return ABSENT if value is _NOTHING else describe(value, str(keys[-1]) if keys else "")


def _replaced(value: Any, keys: Keys, part: Any) -> Any:
    if not keys:
        return part
    key, inner = keys[0], _replaced(_at(value, keys[:1]), keys[1:], part)
    is_record = container_family(value) == "record"
    twin: Any = attributes_of(value) if is_record else copy.copy(value) if isinstance(value, Mapping) else list(value)
    if inner is _NOTHING:
        del twin[key]
    else:
        twin[key] = inner
    if is_record:
        return with_attributes(value, twin)
    return rebuilt_tuple(value, twin) if isinstance(value, tuple) else twin
