"""`epd-lab report`: summarises a run as a table, JSON or an HTML page."""

import argparse
import sys
from pathlib import Path

from epd_lab import flags
from epd_lab.reports.tables import print_json, warn
from epd_lab.reports.text import summary_text
from epd_lab.runs.file import read_run
from epd_lab.runs.summary import summarise
from epd_lab.textfile import check_output, writing


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="epd-lab report",
        description="Summarise a run. Objectives given here replace those that it recorded.",
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a file from `replay` or `simulate`")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a self-contained page with plots"
    )
    flags.add_objectives(parser)
    flags.add_json(parser)
    args = parser.parse_args(argv)

    run = read_run(args.run)
    summary = summarise(run, flags.objectives(args))
    if args.html:
        # Importing matplotlib takes longer than all the rest.
        from epd_lab.reports.page import render_page

        check_output(args.html, args.run)
        page = render_page(run, summary)
        with writing(args.html) as stream:
            stream.write(page.encode())
        print(f"wrote {args.html}", file=sys.stderr)
    warn(summary.warnings)
    if args.json:
        print_json(summary)
    else:
        print(summary_text(summary))
    return 0
