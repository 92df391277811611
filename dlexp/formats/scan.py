"""List a dataset's files, choose among them, and look into each. Every format does that here."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TypeVar

from dlexp.contracts import Read, Store
from dlexp.errors import BadFiles, SampleError, Unsupported, UnsupportedFiles
from dlexp.formats.leftovers import find_leftovers
from dlexp.formats.notes import LeftOut
from dlexp.formats.splits import mixed_splits, mixed_splits_in_table
from dlexp.formats.stream import open_key

T = TypeVar("T")
_SYSTEM_FOLDERS = {"__MACOSX", "lost+found", "@eaDir", "$RECYCLE.BIN", "__pycache__"}
_AT_ONCE = 16
_LOCAL_PIECE, _REMOTE_PIECE = 1 << 12, 1 << 22


def is_clutter(name: str) -> bool:
    """Return whether a file or folder is hidden, or was made by the operating system."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


class Files:
    """The files under `dataset.path`, while a format lists them.

    Args:
        store: The folder, or the one file, that the path names.
        one_file: Whether the path may name one file. That file's key is empty.
        ignore: Says by its name whether a file or folder is to be passed over in silence.

    Example:
        files = Files(store)
        files.keep(lambda key: key.endswith(".csv"))
        line_counts = files.scan(lambda key: sum(1 for _ in files.open(key)))
    """

    def __init__(
        self, store: Store, one_file: bool = True, ignore: Callable[[str], bool] = is_clutter
    ) -> None:
        own_size = store.file_size() if one_file else None
        self.store = store
        self.ignored: set[str] = set()
        """The names of the files and folders that `ignore` has excluded from the listing."""

        def is_ignored(name: str) -> bool:
            if found := ignore(name):
                self.ignored.add(name)
            return found

        self.listed = dict(sorted(store.list(is_ignored))) if own_size is None else {"": own_size}
        """The size of every file that was found, by key, in sorted order."""
        self._leftovers = find_leftovers(self.listed, self.start)
        self.sizes = self.listed
        if self._leftovers:
            self.sizes = {k: size for k, size in self.listed.items() if k not in self._leftovers}
        """The size of each file that holds samples, by key, without backups and the like."""
        self.left_out = LeftOut()
        self._versions: dict[str, str] = {}
        self._was_scanned = False
        self.sample_files: Collection[str] | None = None
        """The files that are one sample each, for a format that scans only a table of them."""

    @property
    def versions(self) -> dict[str, str]:
        """The version, such as an ETag, that each file of `sizes` had before the first `scan`."""
        return {key: version for key, version in self._versions.items() if key in self.sizes}

    def keep(self, holds_samples: Callable[[str], bool], companions: tuple[str, ...] = ()) -> None:
        """Narrow `sizes` to the keys that hold samples, and count the others in `left_out`.

        If `dataset.path` names a single file, that file always stays. Index files are not counted
        as left out.

        Args:
            holds_samples: Given a key, returns whether to keep that file.
            companions: Suffixes that turn a kept file's key into the key of its index file.

        Example:
            files.keep(lambda key: key.endswith(".tar"), (".index.json",))
        """
        kept = {key: size for key, size in self.sizes.items() if not key or holds_samples(key)}
        for key in self.sizes.keys() - kept.keys():
            if not any(key.removesuffix(ending) in kept for ending in companions):
                self.left_out.add(key)
        self._leftovers -= {key + ending for ending in companions for key in kept}
        self.sizes = kept

    def use_markers(self, markers: set[str]) -> None:
        """Stop counting these files as left out, because the format reads them as metadata."""
        self._leftovers -= markers
        self.left_out = LeftOut(self.listed.keys() - self.sizes.keys() - self._leftovers - markers)

    def forget(self, keys: Collection[str]) -> None:
        """Drop files from `sizes` without a note, for a format that has written its own."""
        self.sizes = {key: size for key, size in self.sizes.items() if key not in keys}

    def leftover_notes(self) -> list[str]:
        """Return the note on backups and the like, for a format that does not call `notes`."""
        return LeftOut(self._leftovers).notes(
            "file(s) look like backups, copies, caches or indexes",
            "If one is data of its own, rename it.",
        )

    def notes(self, what_is_left_out: str) -> list[str]:
        """Return the notes on files that were left out, and on splits that are read together."""
        left_out = self.leftover_notes() + self.left_out.notes(what_is_left_out)
        if self.sample_files is not None:
            if len(self.sizes) == len(self.sample_files) + 1:  # One table names all the files.
                return left_out + mixed_splits_in_table(self.sample_files, self.store.where())
            return left_out + mixed_splits(self.sample_files, True, self.store.where())
        return left_out + mixed_splits(self.sizes, not self._was_scanned, self.store.where())

    def start(self, key: str, length: int) -> bytes:
        """Return the first bytes of a file, or all of them if it is shorter."""
        length = min(length, self.listed[key])
        return bytes(self.store.read(Read(key, 0, length))) if length else b""

    def open(self, key: str, sparsely: bool = False) -> IO[bytes]:
        """Open one of the listed files for reading, as a seekable binary file.

        Args:
            key: The file's path, relative to `dataset.path`.
            sparsely: Whether only small, scattered parts will be read, such as headers. If not, a
                remote file is fetched 4 MiB at a time.

        Example:
            header = files.open("a.bin", sparsely=True).read(16)
        """
        piece = _LOCAL_PIECE if sparsely or self.store.local_path(key) else _REMOTE_PIECE
        return open_key(self.store, key, self.listed[key], piece)

    def scan(self, inspect: Callable[[str], T], at_once: int = _AT_ONCE) -> dict[str, T]:
        """Call `inspect` for each file in `sizes`, on threads, and return the results by key.

        The files' versions are recorded first, so a file that changes later is never read with the
        offsets that were found here.

        Args:
            inspect: Given a key, examines that file. For a bad file, it raises `ValueError` with
                the reason, or `SampleError` with a whole sentence.
            at_once: The number of threads.

        Raises:
            BadFiles: With all the bad files. Under `on_error=skip`, the data is then listed again
                without them.

        Example:
            line_counts = files.scan(lambda key: sum(1 for _ in files.open(key)))
        """
        return dict(self.scan_in_turn(inspect, at_once))

    def scan_in_turn(
        self, inspect: Callable[[str], T], at_once: int = _AT_ONCE
    ) -> Iterator[tuple[str, T]]:
        """Do what `scan` does, but yield each key and result, so that not all need be kept."""

        def outcome(key: str) -> T | SampleError:
            try:
                return inspect(key)
            except SampleError as error:
                return error
            except ValueError as error:
                where = self.store.where(key)
                return SampleError(f"Cannot read {where}: {str(error).rstrip('.')}.")

        self._was_scanned = True
        self._versions = self._versions or self.store.versions(list(self.sizes))
        bad = {}
        with ThreadPoolExecutor(at_once) as pool:
            for key, result in zip(self.sizes, pool.map(outcome, self.sizes), strict=True):
                if isinstance(result, SampleError):
                    bad[key] = result
                else:
                    yield key, result
        if bad:
            is_intact = any(isinstance(error, Unsupported) for error in bad.values())
            reasons = {key: str(error) for key, error in bad.items()}
            raise UnsupportedFiles(reasons) if is_intact else BadFiles(reasons)
