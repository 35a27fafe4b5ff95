"""NumPy's .npz format: a zip archive of .npy files."""

from __future__ import annotations

import re
import struct
import zipfile
from typing import BinaryIO

from ndfold.errors import FormatError
from ndfold.storage.blobs import Blob
from ndfold.storage.formats import Asked, Members, NotNumericError, npy, npz_sparse
from ndfold.storage.formats.zipped import Member
from ndfold.storage.protocol import Description, Stored

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and the extras
_END = struct.Struct("<10xH10x")  # the count of entries, in the record that only a comment may follow
_MAX_COMMENT = _SEE_ZIP64 = 0xFFFF
_ENCRYPTED, _UTF8 = 0x1, 0x800
_MAX_RATIO = 1032  # deflate's best: 258 bytes from 2 bits
# Other archives, by a file that they hold.
_OTHERS = {
    r"(.*/)?data\.pkl": "a PyTorch checkpoint, a pickle that ndfold never loads. Save it as safetensors",
    r"(.*/)?(\.zarray|\.zgroup|zarr\.json)": "a zipped Zarr store. Unzip it first",
}


def members(blob: Blob, asked: Asked) -> Members:
    with blob.stream() as file:
        entries = _directory(file, blob)
        named = [entry for entry in entries if _name(entry) == asked.name]
        if not named:
            _refuse_others([entry.filename for entry in entries], blob.label)
        # Of two entries with one name, the later one holds, as it does for NumPy.
        found = {_name(entry): _member(file, blob, entry) for entry in named or entries}
    if npz_sparse.is_sparse(set(found)):
        return {asked.location.stem: npz_sparse.SparseArchive(blob, found)}
    return {name: _array(each) if isinstance(each, Member) else each for name, each in found.items()}


def _name(entry: zipfile.ZipInfo) -> str:
    return entry.filename.removesuffix(".npy")


def _directory(file: BinaryIO, blob: Blob) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
        # zipfile ignores the count, so a damaged length could hide entries from it.
        file.seek(max(blob.size - _END.size - _MAX_COMMENT, 0))
        tail = file.read(_END.size + _MAX_COMMENT)
        [count] = _END.unpack_from(tail, tail.rindex(b"PK\5\6", 0, len(tail) - _END.size + 4))
        if count not in (len(entries) % 2**16, _SEE_ZIP64):
            raise ValueError(f"it lists {len(entries):,} of its {count:,} files")
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        raise FormatError(f"{blob.label}: the zip archive is damaged or truncated ({error}).") from None
    return entries


def _refuse_others(names: list[str], label: str) -> None:
    for pattern, what in _OTHERS.items():
        if any(re.fullmatch(pattern, name) for name in names):
            raise FormatError(f"{label} is {what}.")
    arrays = {name.removesuffix(".npy") for name in names if name.endswith(".npy")}
    if names and not arrays:
        raise FormatError(f"{label} is a zip archive with no .npy files in it. Unzip it first.")


def _member(file: BinaryIO, blob: Blob, entry: zipfile.ZipInfo) -> Member | FormatError:
    name = _name(entry)
    owner = f"{blob.label}[{name!r}]"
    damaged = FormatError(f"{owner} is damaged (the zip directory does not match it).")
    if not 0 <= entry.header_offset <= blob.size - _LOCAL_HEADER.size:
        raise damaged
    file.seek(entry.header_offset)
    signature, named, extra = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    own_name = file.read(named).decode("utf-8" if entry.flag_bits & _UTF8 else "cp437", "replace")
    start, packed, size = file.tell() + extra, entry.compress_size, entry.file_size
    if signature != b"PK\3\4" or own_name != entry.orig_filename or start + packed > blob.size:
        raise damaged
    if not entry.filename.endswith(".npy"):
        return NotNumericError(f"{owner} is not a .npy file.")
    deflated = entry.compress_type == zipfile.ZIP_DEFLATED
    if entry.flag_bits & _ENCRYPTED or not (deflated or entry.compress_type == zipfile.ZIP_STORED):
        raise FormatError(
            f"{owner} is encrypted, or compressed in a way that NumPy never writes. Unzip it first."
        )
    if size > _MAX_RATIO * packed if deflated else size != packed:
        raise damaged
    return Member(blob, name, start, packed, size, entry.CRC, deflated)


def _array(member: Member) -> Stored | FormatError:
    try:
        return npy.array(member, member.label).described(Description(member.name))
    except NotNumericError as error:
        # Only these: to pass over a damaged array would make the others look like all that was saved.
        return error
