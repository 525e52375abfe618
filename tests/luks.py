"""LUKS headers from cryptsetup, with key slots that take no time to open."""

from support import run

QUICK_PBKDF2 = "--pbkdf pbkdf2 --pbkdf-force-iterations 1000"


def luks_format(path, size, flags, passphrase):
    """Makes `path` a sparse file that begins with a header."""
    with path.open("wb") as file:
        file.truncate(size)
    run("/sbin/cryptsetup", "luksFormat", "-q", *flags.split(), path, passphrase)
    return path
