"""Runs the benchmark. A missed target is printed; contenders that disagree are an error."""

from __future__ import annotations

import argparse
import fnmatch
import gc
import json
import pathlib

from benchmarks import cases, harness, peers


def report(name: str, case: cases.Case, results: dict[str, harness.Result]) -> None:
    print(name)
    for contender, result in results.items():
        ratio = result.milliseconds / results["ours"].milliseconds
        memory = "" if contender in case.remote else f"+{result.peak_megabytes:.0f} MB"
        line = f"  {contender:26}{result.milliseconds:10.3f} ms{memory:>10}{ratio:9.2f}x ours"
        if target := case.targets.get(contender):
            line += f"   target {target:.3g}x: {'met' if ratio >= target else 'MISSED'}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--json", type=pathlib.Path, metavar="FILE", help="write {case: {contender: median_ms}}"
    )
    parser.add_argument("--chart", type=pathlib.Path, metavar="FILE", help="draw the main cases")
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter with torch and fbgemm")
    parser.add_argument("--addons", metavar="PYTHON", help="one with Recommenders-Addons")
    parser.add_argument("--sweep", action="store_true", help="add the cases that look for cliffs")
    parser.add_argument(
        "--cases", nargs="+", metavar="PATTERN", help="run only these, of all cases"
    )
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender")
    parser.add_argument(
        "--small", action="store_true", help="tiny sizes, to check that it all runs"
    )
    options = parser.parse_args()

    shrink = 128 if options.small else 1
    main_cases = cases.main_cases(shrink)
    chosen = main_cases | (cases.sweep_cases(shrink) if options.sweep or options.cases else {})
    for pattern in options.cases or []:
        if not fnmatch.filter(chosen, pattern):
            parser.error(f"No case matches {pattern}. The cases are: {', '.join(chosen)}.")

    medians = {}
    for name, case in chosen.items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in options.cases or ["*"]):
            continue
        contenders = {contender: make() for contender, make in case.local.items()}
        for peer, make in case.remote.items():
            if python := options.addons if peer == "addons" else options.peers:
                contenders[peer] = peers.Remote(python, *make)
        harness.check(contenders, case.tolerance)
        results = harness.measure(contenders, min(options.rounds, case.most_rounds), 0.25 / shrink)
        report(name, case, results)
        medians[name] = {contender: result.milliseconds for contender, result in results.items()}
        del contenders
        gc.collect()

    if options.json:
        options.json.write_text(json.dumps(medians, indent=2) + "\n")
    if options.chart:
        from benchmarks import chart

        chart.draw(
            {name: times for name, times in medians.items() if name in main_cases}, options.chart
        )


if __name__ == "__main__":
    main()
