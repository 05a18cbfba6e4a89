"""Where machine code is kept between runs."""

import getpass
import os
import tempfile
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from threading import Lock

from verdictmri.atomic import cache_folder, make_folder

COMPILING = Lock()


def code_folder() -> Path:
    return _folder(cache_folder().absolute())


@cache
def _folder(cache: Path) -> Path:
    """In the cache or, if that cannot be written, among the temporary files.

    What is in it gets executed, so it is this user's alone. It is named after the source of all compiled code, since
    Numba notices a change only in the file of the function that it compiles.
    """
    user = os.geteuid() if hasattr(os, "geteuid") else getpass.getuser()
    package = Path(__file__).parent.parent
    sources = sorted([*package.glob("fusion/*.py"), *package.glob("fitting/*/*.py")])
    name = f"verdictmri-code-{user}-{sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:12]}"
    for parent in (cache, Path(tempfile.gettempdir())):
        with suppress(OSError):
            make_folder(parent, parent)
            (folder := parent / name).mkdir(mode=0o700, exist_ok=True)
            status = folder.lstat()
            if isinstance(user, str) or (status.st_uid == user and not status.st_mode & 0o022):
                tempfile.TemporaryFile(dir=folder).close()
                return folder
    return Path(tempfile.mkdtemp(prefix=name))
