"""Files in which tests note what really happened."""

import threading

_lock = threading.Lock()  # On Windows, two threads that append at once can write at the same place.


def add_line(path, line):
    with _lock, path.open("a") as file:
        file.write(f"{line}\n")
