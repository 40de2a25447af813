"""Checks the pallas route on this machine's GPU, races it against the others, and prints a Markdown table.

It needs jaxinfer's dependencies, and no network. Run it again to go on where it stopped.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the card

import jax

from jaxinfer import ModelError
from jaxinfer.backends.gpu.lowering_cache import kernel_sources
from jaxinfer.backends.select import choose_route, device_name
from jaxinfer.digests import digest
from jaxinfer.filesystem import replacing_file
from jaxinfer.host import cache_folder
from scripts.gpu.parts import PARTS, STAGES, Setup
from scripts.gpu.runner import Finding, OutOfTimeError, report, run_stage, wait_for_turn

PART_LIMIT_S = 420
DRY_PART_LIMIT_S = 3600


def run_parts(names: list[str], dry_run: bool, minutes: float, done: dict[str, list[Finding]], path: Path) -> None:
    """Adds each part's findings to `done`, and saves that in `path`."""
    command = [sys.executable, __file__]
    if dry_run:
        command.append("--dry-run")
    command.append("--worker")
    deadline = time.monotonic() + 60 * minutes
    limit_s = DRY_PART_LIMIT_S if dry_run else PART_LIMIT_S
    for stage in STAGES:
        for name, findings in run_stage(command, [name for name in stage if name in names], deadline, limit_s):
            print(f"{name}: {'passed' if all(finding.passed for finding in findings) else 'FAILED'}", file=sys.stderr)
            done[name] = findings
            with replacing_file(path) as fresh:
                fresh.write_text(json.dumps(done))


def table(done: dict[str, list[Finding]]) -> str:
    rows = [("Part", "Check", "Result"), ("---",) * 3]
    for name in PARTS:
        for finding in done.get(name, []):
            rows.append((name, finding.label, finding.value if finding.passed else f"**FAILED** {finding.value}"))
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"run only these, even if they have run: {', '.join(PARTS)}")
    parser.add_argument("--again", action="store_true", help="also run the parts that have run")
    parser.add_argument("--dry-run", action="store_true", help="tiny shapes, in the interpreter, on any device")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop after this time (default: %(default)s)")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder() / "xla"))  # for the processes that it starts
    if options.worker:
        name = options.worker[0]
        folder = Path(options.worker[1])
        for finding in PARTS[name](Setup(options.dry_run, lambda: wait_for_turn(folder))):
            report(folder, finding)
        return

    try:
        route = choose_route("pallas-interpret" if options.dry_run else "pallas")
    except ModelError as error:
        sys.exit(f"{error}; try --dry-run")
    heading = f"{device_name()}, JAX {jax.__version__}, route {route.name}"
    if options.dry_run:
        heading += ", tiny shapes"
    path = cache_folder() / f"gpu-check-{digest((heading, kernel_sources()))}.json"
    saved = json.loads(path.read_text()) if path.exists() else {}
    done = {name: [Finding(*finding) for finding in findings] for name, findings in saved.items()}
    wanted = options.parts or list(PARTS)
    if options.parts or options.again:
        done = {name: findings for name, findings in done.items() if name not in wanted}
    try:
        run_parts([name for name in wanted if name not in done], options.dry_run, options.minutes, done, path)
    except (OutOfTimeError, KeyboardInterrupt):
        print("Stopped; run it again to go on.", file=sys.stderr)
    shown = {name: done[name] for name in wanted if name in done}
    passed = sum(all(finding.passed for finding in findings) for findings in shown.values())
    print(f"{heading}\n\n{table(shown)}\n\n{passed} of {len(wanted)} parts passed, {len(shown) - passed} failed")
    sys.exit(passed < len(wanted))


if __name__ == "__main__":
    main()
