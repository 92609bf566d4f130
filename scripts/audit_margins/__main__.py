import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from neurons.common.errors import Outage, UserError
from scripts import audit_margins
from scripts.audit_margins import cases, study, tables
from scripts.audit_margins.bf16 import FastBf16
from scripts.audit_margins.materials import CODE, PROSE
from scripts.audit_margins.study import Result

MODEL = "HuggingFaceTB/SmolLM2-135M"


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.audit_margins", description=audit_margins.__doc__
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--cases", nargs="+", choices=cases.CASES, default=list(cases.CASES))
    which.add_argument(
        "--pretrained", nargs="?", const=MODEL, metavar="MODEL", help=f"audit one window of {MODEL}, or this"
    )
    parser.add_argument(
        "--texts",
        nargs="+",
        help=f"paths, {CODE} (Python's library) or {PROSE} (its reference); by default both, or for "
        f"--pretrained {PROSE}",
    )
    parser.add_argument("--seeds", nargs="+", type=int, help="by default 1 and 2, or for --pretrained 1")
    parser.add_argument("--out", type=Path, help="a file for every audit's errors, as JSON lines")
    return parser


def run(args: argparse.Namespace) -> list[Result]:
    if args.pretrained:
        chosen = {"pretrained": cases.pretrained(args.pretrained)}
        texts, seeds = args.texts or [PROSE], args.seeds or [1]
    else:
        chosen = {name: cases.CASES[name] for name in args.cases}
        texts, seeds = args.texts or [CODE, PROSE], args.seeds or [1, 2]

    results = []
    with ExitStack() as stack:
        if args.pretrained:
            stack.enter_context(FastBf16())  # type: ignore[no-untyped-call]
        try:
            out = args.out and stack.enter_context(args.out.open("w", buffering=1, encoding="utf-8"))
        except OSError as error:
            raise UserError(f"cannot write {args.out}: {error.strerror}") from error
        for (name, case), text, seed in product(chosen.items(), texts, seeds):
            print(f"Playing {name} on {text}, with seed {seed}", file=sys.stderr)
            for result in study.play(name, case, text, seed):
                results.append(result)
                if out:
                    print(json.dumps(vars(result) | {"errors": dict(result.errors)}), file=out)
    return results


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        results = run(parser().parse_args(arguments))
    except (UserError, Outage) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    print(*tables.report(results), sep="\n")
    return 1 if any(result.is_honest and result.fault for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
