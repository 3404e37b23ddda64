"""Trains re-created bug reports, and scores the judge's first finding about each.

OUT/CASE gets the three captures, and the reports as fixed.txt and broken.txt. Exits 0 if every case is right.
"""

import argparse
import sys
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import gradparity
from runner import CASES, DEVELOPMENT, FURTHER, VARIANTS, soundness, train_all

SETS = {"development": DEVELOPMENT, "further": FURTHER}


def is_in_place(case, finding):
    def expected(name):
        return any(fnmatchcase(name, pattern) for pattern in case.at)

    if case.axis and finding.axis != case.axis:
        return False
    if not case.at or (finding.module and expected(finding.module)):
        return True
    return bool(finding.tensors) and all(map(expected, finding.tensors))


def mark(case, fixed, broken):
    if not fixed.passed:
        return "false alarm" if fixed.findings else "no verdict"
    if not broken.findings:
        return "missed" if broken.passed else "no verdict"
    first = broken.findings[0]
    if first.cause not in case.causes:
        return "unexplained" if first.cause == "unexplained" else "wrong cause"
    return "right" if is_in_place(case, first) else "wrong place"


def score(case, folder):
    """The mark of a case that has been trained into `folder`, and a line about it."""
    sound, evidence = soundness(case, folder)
    if not sound:
        return "unsound", evidence
    reports = {}
    for run in VARIANTS:
        try:
            reports[run] = gradparity.diff(folder / "reference", folder / run)
        except gradparity.InputError as error:
            (folder / f"{run}.txt").write_text(f"{error}\n")
            return "refused", f"{run}: {error}".splitlines()[0]
        (folder / f"{run}.txt").write_text(f"{reports[run]}\n")
    return mark(case, **reports), ", ".join(f"{run}: {said.cause or said.verdict}" for run, said in reports.items())


def check(case, folder):
    sound, evidence = soundness(case, folder)
    return "sound" if sound else "unsound", evidence


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"a case, or one of {', '.join(SETS)}; default: all")
    parser.add_argument("--soundness", action="store_true", help="only check the cases, without the judge")
    args = parser.parse_intermixed_args()
    chosen = {name for word in args.names or SETS for name in SETS.get(word, [word])}
    if unknown := chosen - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    train_all([name for name in CASES if name in chosen], args.out)
    assess, wanted = (check, "sound") if args.soundness else (score, "right")
    totals = {title: Counter() for title in SETS}
    for title, cases in SETS.items():
        for name in filter(chosen.__contains__, cases):
            result, detail = assess(cases[name], args.out / name)
            totals[title][result] += 1
            print(f"{name:32}{result:13}{detail}", flush=True)
    for title, marks in totals.items():
        if marks:
            others = "".join(f", {count} {result}" for result, count in marks.most_common() if result != wanted)
            print(f"{title}: {marks[wanted]} of {marks.total()} {wanted}{others}")
    return 0 if sum(marks[wanted] for marks in totals.values()) == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
