"""The `shimkit` command. Each command loads when it is run, so a damaged one spares the rest."""

import argparse
import os
import sys
from collections.abc import Sequence

from shimkit import ShimkitWarning, __version__
from shimkit._core.arming import ARMING
from shimkit.cli._text import UsageError

_VERIFY_OPTIONS = {
    "ranks": "ranks to simulate (default: 1)",
    "workers": "DataLoader workers on each rank (default: 0)",
    "batch_size": "rows in a batch (default: 1)",
    "resume_ranks": "ranks on which to resume it too (default: half of several)",
    "max_rows": "the row budget (default: 50000)",
    "timeout": "seconds to wait for any one batch (default: 120)",
    "seed": "picks where the stream is stopped (default: 0)",
}


def main(argv: "Sequence[str] | None" = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        return _dispatch(words)
    except (UsageError, ShimkitWarning) as error:
        print(f"shimkit: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `shimkit status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _dispatch(words: list[str]) -> int:
    # What follows `run` belongs to the job, so argparse never sees it.
    if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
        from shimkit.cli import run

        return run.main(words[1:])
    if not words:
        _parser().print_help()
        return 0
    arguments = _parser().parse_args(words)
    if arguments.command != "verify":  # These report a failure, where strict mode would raise it.
        os.environ.pop("SHIMKIT_STRICT", None)
    ARMING.catch_up()
    if arguments.command == "check":
        from shimkit.cli import check

        return check.main(arguments.patterns, arguments.timeout, as_json=arguments.json)
    if arguments.command == "explain":
        from shimkit.cli import explain

        return explain.main(arguments.id)
    if arguments.command == "inspect":
        from shimkit.cli import inspect

        return inspect.main(arguments.path, as_json=arguments.json)
    if arguments.command == "verify":
        from shimkit.cli import verify

        given = {name: getattr(arguments, name) for name in _VERIFY_OPTIONS if name in arguments}
        return verify.main(arguments.target, given, as_json=arguments.json)
    from shimkit.cli import status

    return status.main(as_json=arguments.json, show_all=arguments.all)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shimkit",
        description="Mends silent faults in pinned ML training libraries.",
        epilog="Start with `shimkit status`.",
    )
    parser.add_argument("--version", action="version", version=f"shimkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    showing = command("status", "show how well this environment is protected")
    showing.add_argument("--all", action="store_true", help="list each patch, with its symptom")
    checking = command("check", "show each fault here with its patch off, and gone with it on")
    checking.add_argument("patterns", nargs="*", metavar="PATTERN", help="ids, globs or groups")
    checking.add_argument(
        "--timeout", type=float, default=300, metavar="SECONDS", help="for each run (default: 300)"
    )
    verifying = command("verify", "check that your own stream resumes, and gives each row once")
    verifying.add_argument("target", metavar="FILE.py:FUNCTION", help="or module:function")
    for name, summary in _VERIFY_OPTIONS.items():
        flag = f"--{name.replace('_', '-')}"
        verifying.add_argument(flag, type=int, default=argparse.SUPPRESS, metavar="N", help=summary)
    inspecting = command("inspect", "say whether a resume from a checkpoint would be exact")
    inspecting.add_argument("path", metavar="PATH", help="a checkpoint, or a run's output folder")
    for each in (showing, checking, verifying, inspecting):
        each.add_argument("--json", action="store_true", help="print a JSON list")
    command("explain", "describe one patch").add_argument("id", metavar="ID")
    running = command("run", "run a command with shimkit armed in every Python below it")
    running.add_argument("words", nargs=argparse.REMAINDER, metavar="CMD...")
    return parser
