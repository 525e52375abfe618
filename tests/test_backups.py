"""Runs the commands of docs/backups.md. librbd judges what is restored."""

import os
import re
from pathlib import Path

import pytest

from support import GIB, KIB, MIB, NBD, ROOT, rbd, rbd_json, run

COPY, IMPORT, SCRIPT, BACKUP, RESTORE = re.findall(r"(?s)```\w+\n(.*?)```", (ROOT / "docs/backups.md").read_text())


@pytest.fixture
def shell(name, tmp_path):
    """Runs commands of the page in a new folder, on images of this test."""
    (tmp_path / "backup").write_text(SCRIPT)
    (tmp_path / "backup").chmod(0o755)
    variables = {**os.environ, "PATH": f"{Path(NBD).parent}:{os.environ['PATH']}"}
    return lambda commands, **options: run("bash", "-eu", "-c", commands.replace("rbd/", f"rbd/{name}-"), cwd=tmp_path,
                                           env=variables, **options)


def windows(image):
    """Its size, and all that the tests ever write."""
    return image.size(), [image.read(at, min(48 * MIB, image.size() - at)) for at in (0, 5 * GIB) if at < image.size()]


def test_a_full_copy_and_back(name, shell, open_image, tmp_path):
    rbd("create", f"{name}-disk", "--size", "48M")
    with open_image(f"{name}-disk") as image:
        image.write(os.urandom(5 * MIB), 7 * MIB + 1)
        expected = windows(image)
    shell(COPY + IMPORT)
    assert (tmp_path / "disk.raw").stat().st_blocks * 512 < 6 * MIB
    with open_image(f"{name}-imported") as image:
        assert (windows(image) == expected) is True


@pytest.mark.parametrize("commands, target", [(IMPORT, "imported"), (RESTORE, "restored")], ids=["import", "restore"])
def test_an_image_that_exists_is_left_alone(name, shell, open_image, commands, target):
    rbd("create", f"{name}-disk", "--size", "8M")
    rbd("create", f"{name}-{target}", "--size", "8M")
    with open_image(f"{name}-disk") as image:
        image.write(b"new", 0)
    shell(COPY + BACKUP)
    assert "exists" in shell(f"set +e\n{commands}", status=1)
    with open_image(f"{name}-{target}") as image:
        assert image.read(0, 3) == bytes(3)


def test_a_backup_that_could_not_be_restored_fails_and_says_why(name, shell, open_image, tmp_path):
    latest = tmp_path / "backups/disk/latest"
    rbd("create", f"{name}-disk", "--size", "8M")
    rbd("create", f"{name}-other", "--size", "8M")
    shell(BACKUP.replace("disk", "other") + BACKUP)
    first = latest.resolve()
    assert "no snapshot" in shell(BACKUP.replace("rbd/disk", "rbd/other"), status=1)

    with open_image(f"{name}-disk") as image:
        image.write(os.urandom(8 * MIB), 0)
    assert "File too large" in shell(f"trap '' XFSZ; ulimit -f 4096; {BACKUP}", status=1)
    assert latest.resolve() == first

    shell(BACKUP)
    first.unlink()
    assert first.name in shell(BACKUP, status=1)


@pytest.mark.ceph16
def test_every_night_can_be_restored(name, shell, open_image, tmp_path):
    nights = [
        lambda image: image.write(os.urandom(40 * MIB), 0),
        lambda image: [image.write(b"few", 9 * MIB + 5), image.discard(12 * MIB, 5 * MIB), image.discard(MIB, MIB)],
        lambda image: [image.resize(30 * MIB + 512), image.write(os.urandom(18 * MIB), 77)],
        lambda image: [image.resize(6 * GIB), image.write(b"far", 5 * GIB + 1)],
    ]
    rbd("create", f"{name}-disk", "--size", "48M")
    files, folder = {}, tmp_path / "backups/disk"
    for night in nights:
        with open_image(f"{name}-disk") as image:
            night(image)
            assert shell(f"exec 2>&1; {BACKUP}") == ""
            files[(folder / "latest").resolve()] = windows(image)
    assert [path.stat().st_size < 600 * KIB for path in files] == [False, True, False, True]
    for path, expected in files.items():
        shell(RESTORE if path.samefile(folder / "latest") else RESTORE.replace("latest", path.name))
        with open_image(f"{name}-restored") as image:
            assert (windows(image) == expected) is True
        rbd("rm", "--no-progress", f"{name}-restored")

    [kept] = rbd_json("snap", "ls", f"{name}-disk")
    rbd("snap", "rm", "--no-progress", f"{name}-disk@{kept['name']}")
    assert kept["name"] in shell(BACKUP, status=1) and (folder / "latest").resolve() == path
