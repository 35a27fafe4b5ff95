"""What to say of a folder that is neither a Zarr store nor a model."""

from __future__ import annotations

from collections.abc import Collection

from ndfold.errors import FormatError
from ndfold.storage.location import Location

TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}  # which say what files a table has now
_SUFFIXES = (".npy", ".parquet", ".arrow", ".feather", ".safetensors", ".nc", ".h5", ".hdf5", ".zarr", ".npz")


def refusal(folder: Location, names: Collection[str]) -> FormatError:
    """The error for opening a folder that holds these names."""
    if kind := next((kind for log, kind in TABLE_LOGS.items() if log in (*names, folder.name)), None):
        what = "the log of a" if folder.name in TABLE_LOGS else "a"
        return FormatError(
            f"{folder.label} is {what} {kind} table, whose folder also keeps the files of deleted and "
            f"replaced rows. Get the list of its current files from {kind}'s library, and open that list."
        )
    if "model_index.json" in names:
        return FormatError(
            f"{folder.label} is a diffusers pipeline, with a folder for each of its models. Give one."
        )
    if "snapshots" in names and folder.name.startswith("models--"):
        return FormatError(
            f"{folder.label} is the Hugging Face cache of a model. "
            f"Give the folder of one revision, in {folder.child('snapshots').label}."
        )
    has_partitions = any("=" in name or name.isdigit() for name in names)  # as in year=2024, or 2024
    usual = "**/*.parquet" if has_partitions else "*.npy"
    pattern = next((f"*{end}" for end in _SUFFIXES if any(name.endswith(end) for name in names)), usual)
    return FormatError(
        f"{folder.label} is a folder, but no Zarr array or group. "
        f"To join the files in it, give a pattern such as {folder.child(pattern).label}."
    )
