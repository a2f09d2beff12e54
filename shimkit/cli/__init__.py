"""The `shimkit` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from shimkit.cli import check, explain, run, status
from shimkit.cli._text import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        # What follows `run` belongs to the job, so argparse never sees it.
        if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
            return run.main(words[1:])
        arguments = _parser().parse_args(words or ["status"])
        if arguments.command == "check":
            return check.main(arguments.patterns, arguments.timeout, as_json=arguments.json)
        if arguments.command == "explain":
            return explain.main(arguments.id)
        return status.main(as_json=arguments.json)
    except UsageError as error:
        print(f"shimkit: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `shimkit status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shimkit", description="Mends silent faults in pinned ML training libraries."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    showing = command("status", "show which patches this environment needs")
    checking = command("check", "run each reproducer with its patch off, then on")
    checking.add_argument("patterns", nargs="*", metavar="PATTERN", help="ids or globs")
    checking.add_argument(
        "--timeout", type=float, default=300, metavar="SECONDS", help="for each run (default: 300)"
    )
    for each in (showing, checking):
        each.add_argument("--json", action="store_true", help="print a JSON list")
    command("explain", "describe one patch").add_argument("id", metavar="ID")
    running = command("run", "run a command with shimkit armed in every Python below it")
    running.add_argument("words", nargs=argparse.REMAINDER, metavar="CMD...")
    return parser
