"""Runs a command that cannot change any file outside the writable paths.

It runs as a script, `confine.py METHOD WRITABLE_AS_JSON COMMAND...`. What the command writes elsewhere goes to the
folder that APIR_SCRATCH names, and is read back from there. With `overlay` the kernel sees to that. With `redirect`
Python does, and the kernel refuses what goes round it.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import shutil
import struct
import sys
import tempfile
from pathlib import Path

_SYSTEM = ("/dev", "/proc", "/sys")
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 0x1000, 0x4000, 0x40000
_NO_NEW_PRIVILEGES = 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _CHANGE_FOLDER, _MOVE, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: str | bytes | int | None) -> int:
    encoded = [os.fsencode(each) if isinstance(each, str) else each for each in arguments]
    result = getattr(_libc, name)(*(ctypes.c_long(each) if isinstance(each, int) else each for each in encoded))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return int(result)


def _fd_path(path: str | Path) -> str:
    """A name that stays valid whatever is mounted over the path, and has no comma or colon."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _is_under(path: str, folders: list[str]) -> bool:
    return any(os.path.join(path, "").startswith(os.path.join(each, "")) for each in folders)


def _unshare_mounts() -> str:
    """Returns the option that an overlay needs with the rights that this process has."""
    try:
        _call("unshare", _NEW_MOUNTS)
        option = "redirect_dir=on"
    except PermissionError:
        user, group, option = os.geteuid(), os.getegid(), "userxattr"
        _call("unshare", _NEW_USERS | _NEW_MOUNTS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    _call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    return option


def _mount_points() -> list[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return [os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), line.split()[4])) for line in lines]


def _coverable(folder: str, mounts: list[str], spared: list[str]) -> list[str]:
    """The largest folders with no mount inside. An overlay would hide one."""
    if _is_under(folder, spared) or os.path.islink(folder) or not os.path.isdir(folder):
        return []
    if not any(each != folder and _is_under(each, [folder]) for each in mounts):
        return [folder]
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []
    return [each for name in names for each in _coverable(os.path.join(folder, name), mounts, spared)]


def _overlay(scratch: str, writable: list[str]) -> None:
    """What cannot be covered becomes read-only."""
    option, directory = _unshare_mounts(), os.getcwd()
    mounts, spared, layers, covered = _mount_points(), [*_SYSTEM, *writable], _fd_path(scratch), []
    # No socket can be reached through an overlay.
    bound = re.findall(r" (/.*)", os.fsdecode(Path("/proc/net/unix").read_bytes()))
    kept = {}
    for path in sorted({*writable, *bound}):
        with contextlib.suppress(OSError):
            if not _is_under(path, list(_SYSTEM)) and (path in writable or Path(path).is_socket()):
                kept[path] = _fd_path(path)
    for number, folder in enumerate(_coverable("/", mounts, spared)):
        upper, work = f"{layers}/upper{number}", f"{layers}/work{number}"
        for each in (upper, work):
            os.mkdir(each)
        try:
            shutil.copymode(folder, upper)
            options = f"lowerdir={_fd_path(folder)},upperdir={upper},workdir={work},{option}"
            _call("mount", "overlay", folder, "overlay", 0, options)
            covered.append(folder)
        except OSError:
            continue
    for path, source in kept.items():
        with contextlib.suppress(FileNotFoundError):
            _call("mount", source, path, None, _BIND | _RECURSIVE, None)
    for point in mounts:
        if not _is_under(point, [*spared, *covered]) and os.path.exists(point):
            locked = os.statvfs(point).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
            _call("mount", None, point, None, _REMOUNT | _BIND | _READ_ONLY | locked, None)
    os.chdir(directory)
    # Without root, an overlay cannot write below a folder of another owner.
    for each in (directory, tempfile.gettempdir()):
        if not _is_under(each, spared):
            tempfile.NamedTemporaryFile(dir=each).close()


def _redirect(scratch: str, writable: list[str]) -> None:
    site, temporary, upper = (os.path.join(scratch, name) for name in ("site", "tmp", "upper"))
    for each in (site, temporary, upper):
        os.mkdir(each)
    shutil.copy(Path(__file__).with_name("redirect.py"), Path(site, "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH"))))
    os.environ["APIR_LAYER"] = json.dumps([upper, [*_SYSTEM, site, temporary, *writable]])
    os.environ["TMPDIR"] = temporary
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(temporary, "triton"))


def _landlock(writable: list[str]) -> None:
    version = _call("syscall", _CREATE_RULESET, None, 0, 1)
    of_files = _WRITE_FILE | _TRUNCATE * (version >= 3)
    of_folders = of_files | _CHANGE_FOLDER | _MOVE * (version >= 2)
    rules = _call("syscall", _CREATE_RULESET, struct.pack("=Q", of_folders), 8, 0)
    for path in writable:
        rule = struct.pack("=Qi", of_folders if os.path.isdir(path) else of_files, os.open(path, os.O_PATH))
        _call("syscall", _ADD_RULE, rules, 1, rule, 0)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, rules, 0)


def _confined(method: str, writable: list[str], command: list[str]) -> list[str]:
    scratch = os.path.realpath(os.environ.pop("APIR_SCRATCH"))
    if method == "overlay":
        _overlay(scratch, writable)
        return command
    _redirect(scratch, writable)
    allowed = [*filter(os.path.exists, _SYSTEM), scratch, *writable]
    if sys.platform == "darwin":
        paths = " ".join(f"(subpath {json.dumps(each, ensure_ascii=False)})" for each in allowed)
        profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {paths})"
        return ["sandbox-exec", "-p", profile, *command]
    _landlock(allowed)
    return command


if __name__ == "__main__":
    try:
        program = _confined(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:])
    except OSError as error:
        sys.exit(f"{sys.argv[1]}: {error}")
    try:
        os.execvp(program[0], program)
    except OSError as error:
        sys.exit(f"cannot start {program[0]}: {error.strerror}")
