"""The program: the commands, in a process of their own."""

import atexit
import gc
import os
import sys


def run() -> None:
    status = None

    def leave_at_once() -> None:
        """Taking torch apart would cost a tenth of a small scan's time. Threads and other exit handlers are done."""
        if isinstance(status, int):
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(status)

    atexit.register(leave_at_once)  # before any library's, so that it runs last
    gc.set_threshold(200_000)  # the libraries' objects all last, and looking for garbage among them takes half a second
    sys.setswitchinterval(1e-4)  # or a thread that reads would wait 5 ms for each block while another imports
    from verdictmri.cli.main import main

    try:
        main(prog_name="verdictmri")
    except SystemExit as ending:
        status = ending.code
        raise


if __name__ == "__main__":
    run()
