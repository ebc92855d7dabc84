"""Stage outputs, named by fingerprint.

An output is a folder with a manifest of checksums. It appears by one rename, and counts only while it is
whole. `artifacts/NAME/` holds a copy of each stage's current output, for people and for DVC.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from tuneloop.cache.digests import Checksums, digest
from tuneloop.files import clone, files_under, remove
from tuneloop.project import Project
from tuneloop.records import Record


def manifest_name(stage: str) -> str:
    return f"manifests/{stage}.json"


class Manifest(Record):
    stage: str
    fingerprint: str
    files: dict[str, str]
    inputs: dict[str, str] = {}
    """A short hash of each part of the fingerprint, which tells later what has changed."""


@dataclass(frozen=True)
class Work:
    """What a stage would make, and how. `build` fills the empty folder that it is given."""

    stage: str
    fingerprint: str
    entries: tuple[str, ...]
    build: Callable[[Path], None]
    published_in: Path | None = None
    inputs: Mapping[str, object] = field(default_factory=dict)
    """What the fingerprint is the hash of, under names that mean something to a user."""

    @property
    def marks(self) -> dict[str, str]:
        return {name: digest(value)[:8] for name, value in self.inputs.items()}


def keyed(section: str, values: Mapping[str, object]) -> dict[str, object]:
    """Params as inputs of a `Work`."""
    return {f"{section}.{key}": value for key, value in values.items()}


@dataclass(frozen=True)
class Output:
    path: Path
    manifest: Manifest
    ran: bool = False

    def digest(self, *entries: str) -> str:
        """The hash of the contents of some of this output's files and folders."""
        files = self.manifest.files
        return digest({name: files[name] for name in files if any(map(Path(name).is_relative_to, entries))})


class Store:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.root = project.state / "store"
        self.checksums = Checksums(project.state)

    def get(self, work: Work, force: bool = False) -> Output:
        """The output of `work`, built only if need be, and published."""
        with self._lock(work):
            output = (None if force else self._find(work)) or self._build(work)
            # When it was last used, for `gc`.
            output.path.touch()
            if work.published_in and self._whole(work.published_in, work) != output.manifest:
                self._copy(work, output.path, work.published_in)
        return output

    def has(self, work: Work) -> bool:
        with self._lock(work):
            return self._find(work) is not None

    def peek(self, work: Work) -> Output | None:
        """A whole output of `work`, wherever it is. It changes nothing, and waits for no other run."""
        for folder in filter(None, (work.published_in, self._path(work))):
            if manifest := self._whole(folder, work):
                return Output(folder, manifest)
        return None

    def changes(self, work: Work) -> list[str] | None:
        """The inputs in which `work` differs from the output that is published. None if there is none."""
        if not (last := work.published_in and self._manifest(work.published_in, work)):
            return None
        return [name for name in work.marks | last.inputs if work.marks.get(name) != last.inputs.get(name)]

    def build_in(self, work: Work, folder: Path) -> Output:
        folder.mkdir(exist_ok=True)
        work.build(folder)
        (manifest := self._describe(folder, work)).write(folder / manifest_name(work.stage))
        return Output(folder, manifest, ran=True)

    def digest(self, folder: Path, entry: str) -> str:
        """What `Output.digest` would give for a copy of an entry that is kept elsewhere."""
        return digest(self._checksums(folder, [entry]))

    def _find(self, work: Work) -> Output | None:
        """A whole output of `work`: ours, or one that DVC has put in the workspace, which we adopt."""
        stored = self._whole(self._path(work), work)
        published = self._whole(work.published_in, work) if work.published_in else None
        if work.published_in and published and published != stored:
            draft = self._draft(work)
            self._copy(work, work.published_in, draft)
            return Output(self._commit(draft, work), published)
        return Output(self._path(work), stored) if stored else None

    def _build(self, work: Work) -> Output:
        draft = self._draft(work)
        try:
            manifest = self.build_in(work, draft).manifest
            return Output(self._commit(draft, work), manifest, ran=True)
        finally:
            remove(draft)

    def _path(self, work: Work) -> Path:
        return self.root / work.stage / work.fingerprint

    def _lock(self, work: Work) -> AbstractContextManager[None]:
        return self.project.lock(f"{work.stage}-{work.fingerprint}", f"another run of the same {work.stage}")

    def _draft(self, work: Work) -> Path:
        draft = self._path(work).with_suffix(".draft")
        remove(draft)
        draft.mkdir(parents=True)
        return draft

    def _commit(self, draft: Path, work: Work) -> Path:
        remove(self._path(work))
        return draft.rename(self._path(work))

    def _describe(self, folder: Path, work: Work) -> Manifest:
        files = self._checksums(folder, work.entries)
        return Manifest(stage=work.stage, fingerprint=work.fingerprint, files=files, inputs=work.marks)

    def _checksums(self, folder: Path, entries: Iterable[str]) -> dict[str, str]:
        files = [file for entry in entries for file in files_under(folder / entry)]
        names = [file.relative_to(folder).as_posix() for file in files]
        return dict(zip(names, self.checksums.of(files), strict=True))

    def _whole(self, folder: Path, work: Work) -> Manifest | None:
        manifest = self._manifest(folder, work)
        whole = manifest and manifest.fingerprint == work.fingerprint and manifest == self._describe(folder, work)
        return manifest if whole else None

    @staticmethod
    def _manifest(folder: Path, work: Work) -> Manifest | None:
        try:
            return Manifest.read(folder / manifest_name(work.stage))
        except (FileNotFoundError, ValueError):
            return None

    @staticmethod
    def _copy(work: Work, source: Path, target: Path) -> None:
        """The manifest goes first and comes back last, so that a partial copy never passes for a whole one."""
        manifest = manifest_name(work.stage)
        remove(target / manifest)
        for entry in (*work.entries, manifest):
            remove(target / entry)
            clone(source / entry, target / entry)
