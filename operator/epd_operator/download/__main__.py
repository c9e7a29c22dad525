"""Fetches each source, given as JSON. A failure's last line is `Reason: what to do`."""

import json
import signal
import sys
from pathlib import Path

from epd_operator.desired.model_files import WITH_SHARDS, Source
from epd_operator.download.fetching import DownloadError, fetch

TERMINATION_LOG = Path("/dev/termination-log")


def main() -> int:
    # A container's first process ignores SIGTERM unless it asks for it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped. Finished files are kept."))
    sources = [Source(**json.loads(word)) for word in sys.argv[1:] if word != WITH_SHARDS]
    for source in sources:
        try:
            print(fetch(source, Path(source.cached_path), WITH_SHARDS in sys.argv), flush=True)
        except DownloadError as error:
            print(line := f"{error.problem.reason}: {error.problem.message}", file=sys.stderr)
            if TERMINATION_LOG.exists():
                TERMINATION_LOG.write_text(line)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
