"""What differs between Linux, macOS and Windows. No other module asks which one it runs on."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import signal
import socket
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, BinaryIO, TypeVar

import numpy as np

T = TypeVar("T")

SIGPIPE = 13  # which Windows has no name for
MAPS = "/proc/self/maps"  # only Linux has it
_LONGEST_CALL = 2**30  # in bytes. macOS and Windows refuse to move 2 GiB or 4 GiB at once

if sys.platform == "win32":
    import msvcrt

    BINARY = os.O_BINARY
    PRIVATE = 0o777  # a file would keep a private folder's access list when it is moved out
    _PATIENCE = 2  # seconds for a reader or a virus scanner to close a file
    _EPOCH = 11_644_473_600 * 10**7  # 1970, in tenths of a microsecond since 1601
    _END_OF_FILE = 38  # an error's number
    _LONGEST_FOLDER = 247  # characters in its path, unless the system's LongPathsEnabled is set

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = ctypes.c_void_p
    NATIVE_CALLS = {
        "handle_of": ctypes.CDLL("ucrtbase")._get_osfhandle,
        "read_file": _kernel.ReadFile,
        "time": _kernel.GetSystemTimePreciseAsFileTime,
    }
    NATIVE = """
declare ptr @system.handle_of(i32)
declare i32 @system.read_file(ptr, ptr, i32, ptr, ptr)
declare void @system.time(ptr)

define internal i64 @read_at(i32 %file, ptr %into, i64 %nbytes, i64 %offset) nounwind {
  %overlapped = alloca [4 x i64]
  %done = alloca i32
  %place = insertvalue [4 x i64] zeroinitializer, i64 %offset, 2
  store [4 x i64] %place, ptr %overlapped
  %handle = call ptr @system.handle_of(i32 %file)
  %wanted = trunc i64 %nbytes to i32
  call i32 @system.read_file(ptr %handle, ptr %into, i32 %wanted, ptr %done, ptr %overlapped)
  %count = load i32, ptr %done
  %got = zext i32 %count to i64
  ret i64 %got
}

define internal i64 @nanoseconds() nounwind {
  %time = alloca i64
  call void @system.time(ptr %time)
  %ticks = load i64, ptr %time
  %now = mul i64 %ticks, 100
  ret i64 %now
}
"""

    def read_at(file: int, into: memoryview, offset: int) -> int:
        return _move(_kernel.ReadFile, file, into, offset)

    def write_at(file: int, data: bytes | memoryview, offset: int) -> int:
        return _move(_kernel.WriteFile, file, data, offset)

    def _move(call: Callable[..., int], file: int, data: bytes | memoryview, offset: int) -> int:
        part, done = np.frombuffer(data, np.uint8)[:_LONGEST_CALL], ctypes.c_uint32()
        overlapped, address = (ctypes.c_int64 * 4)(0, 0, offset, 0), ctypes.c_void_p(part.ctypes.data)
        is_done = call(_handle(file), address, part.size, ctypes.byref(done), overlapped)
        if not is_done and (error := ctypes.get_last_error()) != _END_OF_FILE:
            raise ctypes.WinError(error)
        return done.value

    def _handle(file: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(msvcrt.get_osfhandle(file))

    def resize(file: BinaryIO, size: int) -> None:
        file.seek(size)  # `truncate` would write every zero
        if not _kernel.SetEndOfFile(_handle(file.fileno())):
            raise ctypes.WinError(ctypes.get_last_error())

    def flock(file: BinaryIO, shared: bool, wait: bool) -> None:
        raise OSError(errno.ENOSYS, "A lock needs an open file, and Windows cannot rename one or its folder")

    def patiently(call: Callable[..., T], *args: Any) -> T:
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            with suppress(PermissionError):
                return call(*args)
            time.sleep(0.005)
        return call(*args)

    def make_folder(path: str, mode: int = 0o777) -> None:
        try:
            patiently(os.mkdir, path, mode)
        except FileNotFoundError:  # which is also how Windows refuses a long path
            if len(path) <= _LONGEST_FOLDER or _has_long_paths():
                raise
            raise OSError(
                f"Cannot make the folder {path}, because Windows allows its path only {_LONGEST_FOLDER} "
                "characters. Use a shorter path, or turn on Windows's setting LongPathsEnabled."
            ) from None

    def _has_long_paths() -> bool:
        ask = getattr(ctypes.WinDLL("ntdll"), "RtlAreLongPathsEnabled", None)  # from Windows 10
        return ask is not None and bool(ask() & 0xFF)  # it returns one byte

    def opened(path: str, mode: str) -> BinaryIO:
        with suppress(PermissionError):
            return open(path, mode)  # type: ignore[return-value]
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        return patiently(open, path, mode)  # type: ignore[return-value]

    def rename(source: str, target: str, replace: bool = False) -> None:
        try:
            patiently(os.replace if replace else os.rename, source, target)
        except PermissionError:
            advice = "Windows cannot replace what is open or mapped. Close it here and in other programs"
            raise PermissionError(errno.EACCES, advice, target) from None

    def flush(path: str) -> None:
        if not os.path.isdir(path):
            with opened(path, "r+b") as file:
                os.fsync(file.fileno())

    def is_private(status: os.stat_result) -> bool:
        return True  # the status does not say. What lies in a user's profile is private

    def with_slashes(path: str) -> str:
        return re.sub("^/(?=[A-Za-z]:)", "", path.replace("\\", "/"))  # as in file:///C:/x

    def changed(path: str, status: os.stat_result) -> int:
        # st_ctime is when the file was made. The numbers ask only for attributes, of a file or a folder.
        handle = ctypes.c_void_p(_kernel.CreateFileW(path, 0x80, 7, None, 3, 2**25, None))
        times = (ctypes.c_int64 * 5)()
        _kernel.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times))
        _kernel.CloseHandle(handle)
        return max(int(times[3]) - _EPOCH, 0) * 100

    def is_closed_pipe(error: Exception) -> bool:
        is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
        return isinstance(error, BrokenPipeError) or (is_invalid and stat.S_ISFIFO(os.fstat(1).st_mode))

    def signal_self(number: int) -> None:
        signal.raise_signal(number)  # os.kill would end the process at once

    def shield_children() -> None:
        """Windows has no signal mask, so a child gets Ctrl-C until it ignores that itself."""

    def at_fork(**hooks: Callable[[], object]) -> None:
        """Windows has no fork."""

else:
    import fcntl

    BINARY = 0  # for `os.open`
    PRIVATE = 0o700  # the mode of a folder of drafts
    # The ways in which file systems say that they cannot flush a folder, or let it be opened for that.
    _REFUSALS = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF, errno.EACCES}

    # `NATIVE` defines @read_at and @nanoseconds for generated code, by way of these.
    _library = ctypes.CDLL(None)
    NATIVE_CALLS = {"pread": _library.pread, "clock_gettime": _library.clock_gettime}
    NATIVE = f"""
declare i64 @system.pread(i32, ptr, i64, i64)
declare i32 @system.clock_gettime(i32, ptr)

define internal i64 @read_at(i32 %file, ptr %into, i64 %nbytes, i64 %offset) nounwind {{
  %got = tail call i64 @system.pread(i32 %file, ptr %into, i64 %nbytes, i64 %offset)
  ret i64 %got
}}

define internal i64 @nanoseconds() nounwind {{
  %time = alloca {{i64, i64}}
  call i32 @system.clock_gettime(i32 {time.CLOCK_MONOTONIC}, ptr %time)
  %both = load {{i64, i64}}, ptr %time
  %seconds = extractvalue {{i64, i64}} %both, 0
  %part = extractvalue {{i64, i64}} %both, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %part
  ret i64 %now
}}
"""

    def read_at(file: int, into: memoryview, offset: int) -> int:
        """Read some bytes from a position, and give their count. Threads may share the file."""
        return os.preadv(file, [into[:_LONGEST_CALL]], offset)

    def write_at(file: int, data: bytes | memoryview, offset: int) -> int:
        return os.pwrite(file, data[:_LONGEST_CALL], offset)

    def resize(file: BinaryIO, size: int) -> None:
        file.truncate(size)

    def flock(file: BinaryIO, shared: bool, wait: bool) -> None:
        """Raises `BlockingIOError` if another has the lock, and any other `OSError` if there are no locks."""
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))

    def patiently(call: Callable[..., T], *args: Any) -> T:
        """Make a call on a path that others may be using or removing. Windows refuses it meanwhile."""
        return call(*args)

    def make_folder(path: str, mode: int = 0o777) -> None:
        """As `os.mkdir`, and patiently. `FileNotFoundError` always means that there is no parent."""
        os.mkdir(path, mode)

    def opened(path: str, mode: str) -> BinaryIO:
        """As `open`, and patiently."""
        return open(path, mode)  # type: ignore[return-value]

    def rename(source: str, target: str, replace: bool = False) -> None:
        """Move a file or a folder. Only with `replace` may there be a file at `target`."""
        (os.replace if replace else os.rename)(source, target)

    def flush(path: str) -> None:
        """Have a file's bytes reach the disk, or a folder's names if its file system can do that."""
        try:
            file = os.open(path, os.O_RDONLY)
            try:
                os.fsync(file)
            finally:
                os.close(file)
        except OSError as error:
            if error.errno not in _REFUSALS or not os.path.isdir(path):
                raise

    def is_private(status: os.stat_result) -> bool:
        """Whether a file or a folder is closed to all other users."""
        return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)

    def with_slashes(path: str) -> str:
        """A local path whose parts are divided as a URL's are."""
        return path

    def changed(path: str, status: os.stat_result) -> int:
        """When a file last changed, by a date that no program can set. It is 0 if there is none."""
        return status.st_ctime_ns

    def is_closed_pipe(error: Exception) -> bool:
        """Whether an error says that the reader of the output has gone."""
        return isinstance(error, BrokenPipeError)

    def signal_self(number: int) -> None:
        os.kill(os.getpid(), number)

    def shield_children() -> None:
        """Keep Ctrl-C from the processes that this thread starts, which inherit its signal mask."""
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # first, because starting it unblocks SIGINT
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})

    def at_fork(**hooks: Callable[[], object]) -> None:
        os.register_at_fork(**hooks)


def file_clock() -> int:
    """A time, in nanoseconds, that no file which is written from now on will be dated before."""
    if sys.platform == "linux":
        return time.clock_gettime_ns(5)  # CLOCK_REALTIME_COARSE, which lags by a few milliseconds
    return time.time_ns() - 16_000_000  # Windows dates files by a clock that ticks 64 times a second


def mapped_at(address: int) -> tuple[str, int] | None:
    """The file that is mapped at an address, and the offset there. Raises `OSError` if that is unknown."""
    with open(MAPS, "rb") as maps:
        for line in maps:
            span, _, offset, *_, name = line.rstrip(b"\n").split(maxsplit=5)
            low, high = (int(end, 16) for end in span.split(b"-"))
            if low <= address < high and name.startswith(b"/") and os.path.isfile(name):
                return os.fsdecode(name), int(offset, 16) + address - low
    return None


@cache
def host() -> str:
    """A name that processes share if a path leads them to the same file, with the same inode.

    A host's name would not do on Linux, because containers may share it and yet have disks of their own.
    """
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return boot.read().strip() + os.readlink("/proc/self/ns/mnt")
    except OSError:
        return socket.gethostname()


def process_space() -> str:
    """A name that processes share if they see one another's ids. It outlasts a restart of the host."""
    with suppress(OSError):
        return socket.gethostname() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()
