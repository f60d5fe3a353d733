"""What to do about a sample that is stuck in a `while` loop of the user's."""

from __future__ import annotations

from ..core.crash_policy import WorkerState, loop_in
from ..introspect.source import repeat_around
from ..introspect.user_code import is_user_file, place
from . import provenance
from .verdict import brief


def advice_on_a_retry_loop(seen: WorkerState) -> str | None:
    turns, found = seen.turns, loop_in(seen.stack)
    for it in seen.stack[:3] if found is None and seen.is_computing else ():
        if is_user_file(it.file) and (repeat := repeat_around(it.file, it.line)):
            return (
                f"the loop at {place(it.file, repeat.lineno)} repeats a stream, and never ends if that gives nothing, "
                "as in a worker whose share is empty; use fewer workers or more shards, or stop after an empty pass"
            )
    if found is None or (turns is not None and not turns.tries):
        return None
    file, loop = found
    says = f"the loop at {place(file, loop.lineno)}"
    if turns is None:
        may_turn = seen.is_computing is not False or any("sleep(" in it.source for it in seen.stack[:1])
        advice = f"{says} may never end; see which test or `except` sends it round again on every try"
        return advice if may_turn else None
    often = f"on {turns.alike} of {turns.tries} tries" if turns.tries > 1 else "at the first try"
    if turns.caught is not None:
        caught = brief(turns.caught, 200).removesuffix(".")
        says += f" tries again after an error. On a second run it swallowed this {often}: {caught}"
        return f"{says}. Fix that, and limit the tries"
    if turns.test is None:
        return None
    values = ", ".join(f"{name} = {value.text}" for name, value in turns.test.values[:3])
    says += f" went round again {often} after `{turns.test.source}` at {turns.test.place}" + f", with {values}" * bool(
        values
    )
    if turns.provenance is not None:
        lead = provenance.lead_on(turns.provenance, False)
        return "; ".join([f"{says}. There, {lead.advice}", *lead.seen[:2]])
    return f"{says}; if it never ends, see whether this sample can pass that test, and limit the tries"
