"""What the failing expression's operands show by themselves, where no experiment has found a cause or a cure."""

from __future__ import annotations

import itertools
import re

from ..core.controls import Controls
from ..introspect.values import Value
from ..report import words
from . import checks
from .traps import Facts

NOTHING_THERE = re.compile(r"empty|zero|\b0\b|^(Index|Assertion)Error|at least one|not enough", re.I)
_NO_RANGE = re.compile(r"empty range|by zero|high <= 0|low >= high")
_NO_SUCH_AXIS = re.compile(r"Dimension out of range|too many indices|axis -?\d+ is out of bounds|tuple index out of")
_PAST_AN_AXIS = re.compile(r"index (\d+) is out of bounds for (?:axis|dimension) (\d+) with size (\d+)")


def advice_on(facts: Facts, controls: Controls, is_one: bool) -> str | None:
    """`is_one` is False when many samples fail alike, and leaving them out is no cure."""
    rules = (_empty_or_none, failed_check, _past_the_end, _too_few_axes, _not_in_a_list)
    return next(filter(None, (rule(facts, controls, is_one) for rule in rules)), None)


def failed_check(facts: Facts, controls: Controls, is_one: bool) -> str | None:
    check = controls.check or facts.failure.check
    return "; ".join(clash) if check and (clash := checks.clash_of(check, is_one)) else None


def _empty_or_none(facts: Facts, controls: Controls, is_one: bool) -> str | None:
    """One that is so in healthy samples too explains nothing."""
    failure, differing = facts.failure, [name for name, _, _ in facts.differing]
    for name, value in sorted(facts.values.items(), key=lambda item: len(item[0])):
        is_usual = any(name in operands for operands in controls.healthy_operands) and name not in differing
        place = failure.frames[0].place if failure.frames else "this line"
        if not is_usual and value.empty and NOTHING_THERE.search(f"{failure.error.type} {failure.error.message}"):
            return f"`{name}` is empty at {place}; handle that case{', or drop such samples' * is_one}"
        if not is_usual and value.family == "none" and "NoneType" in failure.error.message:
            return f"`{name}` is None at {place}; see where it gets its value"
        if not is_one and name.startswith("self.") and value.text == "0" and _NO_RANGE.search(failure.error.message):
            return f"`{name}` is 0 at {place}; if it counts a list of files, see why that list is empty"
        if name in differing and value.family == "none":
            return f"`{name}` is None at {place}; give such samples a value there{', or filter them out' * is_one}"
    return None


def _past_the_end(facts: Facts, controls: Controls, is_one: bool) -> str | None:
    """Of the index and the table, the one that healthy samples have too is not the odd one."""
    if not facts.raised("IndexError") or (found := _index_and_table(facts)) is None:
        return None
    key, high, table, size = found

    def is_usual(name: str) -> bool:
        return {it[name].text for it in controls.healthy_operands if name in it} == {facts.values[name].text}

    has = f"`{table}` has only {size}"
    if key is None or (is_usual(key) and not is_usual(table)):
        asks = f"this line takes item {high}" if key is None else f"`{key}` is {high} for every sample"
        cure = "see what makes it so short; pad it, or take an item that it has"
        return f"{asks}, but {has}; {cure}" + ", or leave such samples out" * is_one
    says = f"`{key}` reaches {high}, but {has}"
    if is_usual(table):
        says += f", as in healthy samples; if such an index is meant, make `{table}` larger, and if not, "
        return says + ("fix the sample" if is_one else "correct or cap it")
    return (
        f"{says}; pad `{table}` or cap `{key}`, unless the two do not belong together" + ", or fix the sample" * is_one
    )


def _index_and_table(facts: Facts) -> tuple[str | None, int, str, str] | None:
    """The index, unless it is a literal; its highest value; the table; and that one's size, in words."""
    source = _tight(facts.failure.frames[0].source) if facts.failure.frames else ""
    told = _PAST_AN_AXIS.search(facts.failure.error.message)
    axis = int(told[2]) if told else 0
    for (table, held), (key, index) in itertools.product(facts.values.items(), [*facts.values.items(), (None, None)]):
        sizes = held.shape or (held.length or 0,)
        asked = r"(\d+)" if key is None else re.escape(_tight(key))
        read = re.search(rf"(?<![\w.]){re.escape(_tight(table))}\[(?:[^][,]*,){{{axis}}}{asked}[],]", source)
        if read and axis < len(sizes) and not table.endswith((".shape", ".size()")):
            high = int(read[1]) if index is None else _highest(index)
            if high >= sizes[axis] > 0:
                return key, high, table, f"{sizes[axis]} along axis {axis}" if axis else words.count(sizes[0], "item")
    return None


def _tight(source: str) -> str:
    return re.sub(r" (?=\W)|(?<=\W) ", "", source.replace('"', "'"))


def _highest(index: Value) -> int:
    return int(index.extent[1]) if index.extent else int(index.text) if index.text.isdecimal() else -1


def _too_few_axes(facts: Facts, controls: Controls, is_one: bool) -> str | None:
    arrays = [(name, it) for name, it in facts.values.items() if it.family in ("tensor", "array")]
    says = _NO_SUCH_AXIS.search(facts.failure.error.message)
    if not (says and arrays) or (says[0].startswith("tuple") and f"{arrays[0][0]}.shape" not in facts.values):
        return None
    name, value = arrays[0]
    cure = "see where it loses one, as by squeeze(), a sum or a grey image, and keep that axis there"
    return f"`{name}` is {value.text}, and this line needs more axes than that; {cure}"


def _not_in_a_list(facts: Facts, controls: Controls, is_one: bool) -> str | None:
    source = facts.failure.frames[0].source if facts.failure.frames else ""
    for (table, held), (name, value) in itertools.permutations(facts.values.items(), 2):
        if (
            facts.raised("ValueError")
            and f"{table}.index({name})" in source
            and "not in" in facts.failure.error.message
        ):
            wrong = "correct or leave out this sample" if is_one else "bring the two into the same form"
            says = f"`{name}` is {value.text}, which `{table}` ({held.text}) lacks"
            return f"{says}; if the data is right, add it there, and if not, {wrong}"
    return None
