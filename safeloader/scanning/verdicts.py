"""From a finished survey to its report."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..diagnosis.code import brief
from ..evidence.misfit import SIZE_ASPECTS
from ..recovery.tally import cause_of, counted
from ..report import Finding, Report, Sample, Where, words
from ..report.indices import LISTED_IN_FULL, show_index, show_indices
from ..report.text import describe_file
from .itinerary import Itinerary
from .oddities import Oddity, axes_of, is_channels, is_fixed, oddities_of, profile_of
from .summaries import CloseUp, Portrait
from .survey import Cause, Survey
from .worker_checks import worker_findings

_SEEN_OF_EACH = 4
_MOST_SEEN = 40
_FILES_SHOWN = 4


class _Entry(NamedTuple):
    finding: Finding
    ordinals: Sequence[int] = ()


class Verdicts:
    def __init__(self, survey: Survey, itinerary: Itinerary | None, workers: int, collates: bool) -> None:
        self._survey, self._itinerary, self._workers, self._collates = survey, itinerary, workers, collates
        self._columns = dict(sorted(survey.columns.items()))
        self._oddities = [oddity for path, column in self._columns.items() for oddity in oddities_of(path, column)]
        for (path, flaw), ordinals in sorted(survey.not_finite.items()):
            self._oddities.append(Oddity("not-finite", path, f"holds {flaw}", sorted(ordinals)))
        odd = {ordinal for oddity in self._oddities for ordinal in oddity.ordinals}
        odd.update(*(cause.ordinals for cause in survey.causes.values()))
        self._usual = next((ordinal for ordinal in survey.first_loaded if ordinal not in odd), None)
        self._samples = {n: sample for cause in survey.causes.values() for n, sample in cause.samples.items()}
        self._failed_to_collate = {
            n for key, cause in survey.causes.items() if _stage(key) == "collate_fn" for n in cause.ordinals
        }

    def worth_a_second_look(self) -> dict[int, CloseUp]:
        if self._itinerary is None:
            return {}
        keys, usual = self._itinerary.keys, self._usual
        shares_batches = self._collates and self._itinerary.batch_size > 1 and not self._itinerary.has_own_batches
        beside = [keys[usual]] if shares_batches and usual is not None else []
        firsts = [ordinal for oddity in self._oddities for ordinal in oddity.ordinals[:1]]
        more = [ordinal for oddity in self._oddities for ordinal in oddity.ordinals[1:_SEEN_OF_EACH]]
        orders = {ordinal: CloseUp(keys[ordinal], beside) for ordinal in firsts + more[:_MOST_SEEN]}
        return orders | ({usual: CloseUp(keys[usual])} if orders and usual is not None else {})

    def report(self, portraits: dict[int, Portrait]) -> Report:
        survey = self._survey
        self._samples |= {ordinal: portrait.sample for ordinal, portrait in portraits.items()}
        entries = [self._of_oddity(oddity, portraits) for oddity in self._oddities]
        explained = {n for entry in entries if entry.finding.severity == "error" for n in entry.ordinals}
        causes = sorted(survey.causes.items(), key=lambda item: item[1].example[0] if item[1].example else 0)
        entries = [*filter(None, (self._of_cause(key, cause, explained) for key, cause in causes)), *entries]
        entries += map(_Entry, worker_findings(survey, self._workers))
        entries.sort(key=lambda entry: entry.finding.severity != "error")
        bad = sorted({n for entry in entries if entry.finding.severity == "error" for n in entry.ordinals})
        findings = [entry.finding for entry in entries]
        return Report(
            kind="scan",
            summary=self._summary(len(bad), findings),
            indices=self._indices(bad),
            where=Where(),
            samples=tuple(sample for _, sample in sorted(self._samples.items())),
            findings=(*findings, *self._notes()),
            profile=tuple(profile_of(path, column) for path, column in self._columns.items()),
        )

    def _summary(self, bad: int, findings: list[Finding]) -> str:
        read, available = self._survey.read, self._itinerary.available if self._itinerary else 0
        scope = f"{read:,} of {words.count(available, 'sample')}" if read < available else words.count(read, "sample")
        errors, warnings = (sum(finding.severity == name for finding in findings) for name in ("error", "warning"))
        outcome = (
            f"{words.count(bad, 'has', 'have')} errors"
            if bad
            else words.count(errors, "error")
            if errors
            else "no errors"
        )
        outcome += f", {words.count(warnings, 'warning')}" if warnings else ""
        return f"{'partial scan of' if self._survey.cut_short else 'scanned'} {scope}: {outcome}"

    def _of_oddity(self, oddity: Oddity, portraits: dict[int, Portrait]) -> _Entry:
        is_error = oddity.is_structural or oddity.code == "not-finite"
        message = f"{oddity.field} {oddity.says}"
        if oddity.ordinals:
            message += f" in {words.count(len(oddity.ordinals), 'sample')}: {self._listing(oddity.ordinals)}"
        if oddity.is_structural and self._collates:
            first = portraits.get(oddity.ordinals[0])
            is_error = bool(first and first.clashes) or not self._failed_to_collate.isdisjoint(oddity.ordinals)
            message += "" if is_error else "; the loader can collate that"
        message = "\n".join([message, *self._files(oddity.ordinals)])
        finding = Finding(
            oddity.code,
            "error" if is_error else "warning",
            message,
            oddity.field,
            self._indices(oddity.ordinals),
            oddity.help,
        )
        return _Entry(finding, oddity.ordinals)

    def _of_cause(self, key: Any, cause: Cause, explained: set[int]) -> _Entry | None:
        assert cause.example is not None
        example, ordinals = cause.example[1], sorted(cause.ordinals)
        main = example.findings[0]
        if _stage(key) == "collate_fn":
            main = next((found for found in example.findings if found.field and found.field == key[1]), main)
            if (
                len(key) > 2
                and (entry := self._by_the_whole_profile(key, main, ordinals, explained)) is not NotImplemented
            ):
                return entry  # type: ignore[no-any-return]
            ordinals = [ordinal for ordinal in ordinals if ordinal not in explained]
            example = dataclasses.replace(example, findings=(main, *example.findings))
        headline = main.message.partition("\n")[0]
        if ordinals and main.code not in ("len-too-large", "index-out-of-range"):
            headline = f"{counted(len(ordinals), cause_of(example))}: {self._listing(ordinals)}\n  {example.summary}"
        shown = [found for found in example.findings if found.code in ("frame", "stack", "generator-dead")][:2]
        details = [f"  {line}" for found in shown for line in found.message.split("\n")[:2]]
        if _stage(key) == "collate_fn" and example.error:
            details.insert(0, f"  collate_fn raises {brief(example.error)}")
        message = "\n".join([headline, *details, *self._files(ordinals)])
        advice = main.help if main.code not in ("sample-raised", "invalid-sample") else None
        return _Entry(Finding(main.code, "error", message, main.field, self._indices(ordinals), advice), ordinals)

    def _by_the_whole_profile(self, key: Any, main: Finding, ordinals: list[int], explained: set[int]) -> Any:
        """One batch's majority can mislead. NotImplemented leaves the batch's own verdict standing."""
        _, field, aspect, alone = key
        column = self._columns.get(field)
        if alone and 2 * len(ordinals) > self._survey.read:
            message = f"{field or 'the sample'} cannot be collated in most samples"
            return _Entry(Finding(main.code, "error", message, field, help=main.help))
        if not alone and column is not None and aspect in SIZE_ASPECTS and self._is_ragged(field):
            advice = "pass a collate_fn that pads this field or keeps it as a list, or give it one size"
            message = f"{field} varies in size by design, and the loader cannot collate that"
            return _Entry(Finding("ragged-field", "error", message, field, help=advice))
        has_outliers = any(
            oddity.is_structural and field and oddity.field.startswith(field) for oddity in self._oddities
        )
        if (not alone and has_outliers and aspect != "empty") or (ordinals and explained.issuperset(ordinals)):
            return None
        return NotImplemented

    def _is_ragged(self, field: str) -> bool:
        column = self._columns[field]
        axes = axes_of(column)
        return not all(is_fixed(column, axis) for axis in range(is_channels(axes), len(axes)))

    def _notes(self) -> Iterator[Finding]:
        survey = self._survey
        if survey.slowest:
            slowest = ", ".join(f"{self._listing([n])} ({words.duration(seconds)})" for seconds, n in survey.slowest)
            yield Finding("slowest-samples", "note", f"the slowest samples: {slowest}")
        if survey.cut_short:
            yield Finding("partial-scan", "warning", f"this report is partial: {survey.cut_short}")

    def _indices(self, ordinals: Sequence[int]) -> tuple[Any, ...]:
        return tuple(self._itinerary.keys[ordinal] for ordinal in ordinals) if self._itinerary else ()

    def _listing(self, ordinals: Sequence[int]) -> str:
        if self._itinerary is not None:
            return show_indices(self._indices(ordinals[: LISTED_IN_FULL + 1]))
        places = [divmod(ordinal, max(self._workers, 1)) for ordinal in ordinals[:4]]
        named = [f"position {at}" + (f" of worker {worker}" if self._workers > 1 else "") for at, worker in places]
        return ", ".join(named + ["..."] * (len(ordinals) > len(named)))

    def _files(self, ordinals: Sequence[int]) -> list[str]:
        samples: list[Sample] = [self._samples[n] for n in ordinals[:_FILES_SHOWN] if n in self._samples]
        return [
            "  "
            f"{show_index(sample.index if sample.position is None else sample.position)}: "
            f"{', '.join(map(describe_file, sample.files))}"
            for sample in samples
            if sample.files
        ]


def _stage(cause_key: Any) -> str:
    return str(cause_key[0])
