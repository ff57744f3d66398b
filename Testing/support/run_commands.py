"""Runs several commands in one process, or one process group, so that torch is imported once.

python run_commands.py DIRECTORY reads DIRECTORY/commands.json, which maps each name to a package
and its arguments. It writes each command's exit status and output to DIRECTORY/RANK.json.
"""

import json
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from subprocess import CompletedProcess, run


def run_commands(directory, commands, launcher=(), **options):
    """Return a `CompletedProcess` for each name in `commands`, merged over the processes."""
    (directory / "commands.json").write_text(json.dumps(commands, default=str))
    command = [sys.executable, *launcher, __file__, directory]
    process = run(command, capture_output=True, text=True, timeout=550, **options)
    assert process.returncode == 0, process.stderr
    ranks = [json.loads(path.read_text()) for path in sorted(directory.glob("[0-9].json"))]
    results = {}
    for name, arguments in commands.items():
        statuses, stdouts, stderrs = zip(*(rank[name] for rank in ranks), strict=True)
        results[name] = CompletedProcess(
            arguments, max(statuses), "".join(stdouts), "".join(stderrs)
        )
    return results


def _run_module(package_name, *arguments):
    sys.argv, status = [package_name, *map(str, arguments)], 0
    with redirect_stdout(StringIO()) as stdout, redirect_stderr(StringIO()) as stderr:
        try:
            runpy.run_module(package_name, run_name="__main__")
        except SystemExit as error:
            status = error.code or 0
    return status, stdout.getvalue(), stderr.getvalue()


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())  # as with `python -m`
    from cranioshape.runtime.distributed import join_process_group

    directory = Path(sys.argv[1])
    with join_process_group() as process_group:
        results = {}
        for name, command in json.loads((directory / "commands.json").read_text()).items():
            results[name] = _run_module(*command)
            process_group.barrier()
    (directory / f"{process_group.rank}.json").write_text(json.dumps(results))
