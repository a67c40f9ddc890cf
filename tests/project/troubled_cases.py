"""Cases for the report's processes, which start quickly since they need no JAX."""

import os
import time


def note(log, event):
    with log.open("a") as file:
        print(event, file=file)


def logged(log, name, together):
    """It finishes compiling only once this many have begun, so they have to do so side by side."""
    note(log, f"compiles {name}")
    while log.read_text().count("compiles") < together:
        time.sleep(0.01)
    note(log, f"compiled {name}")

    def measure():
        note(log, f"begins {name}")
        time.sleep(0.05)
        note(log, f"ends {name}")
        return {"process": os.getpid()}

    return measure


def raises():
    raise MemoryError("too large")


def crashes():
    return lambda: os._exit(3)


def hangs():
    time.sleep(600)


def hangs_later():
    return hangs


def works():
    return lambda: {"answer": 42}
