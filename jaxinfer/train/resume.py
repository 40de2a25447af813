"""The folder of an unfinished training. It holds the training data, so it is private."""

import contextlib
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxinfer.errors import ModelError, first_line
from jaxinfer.filesystem import make_private, replacing_file, replacing_folder
from jaxinfer.loading.checkpoint import as_json
from jaxinfer.loading.destination import files_under
from jaxinfer.loading.orbax_store import checkpointer, save_arrays
from jaxinfer.train.teacher import TEACHER_OUTPUT_FILES

VERSION = 1
_SETTINGS = "training.json"
_NOTES = "notes.json"
_ARRAYS = "arrays"
_OWN_FILES = {_SETTINGS, f"checkpoint/{_NOTES}", *(f"lessons/{name}" for name in TEACHER_OUTPUT_FILES)}
_ORBAX_FILE = re.compile(
    rf"checkpoint/{_ARRAYS}/(ocdbt\.process_\d+/)?(d/[0-9a-f]{{32}}|manifest\.ocdbt|array_metadatas/process_\d+"
    r"|_METADATA|_CHECKPOINT_METADATA|_sharding|_strings\.json|commit_success\.txt)"
)


class ResumeFolder:
    """Keeps a training's settings, teacher outputs and latest checkpoint. It never deletes a file of the user's."""

    def __init__(self, out: Path) -> None:
        target = out.resolve()
        self.folder = target.with_name(f"{target.name}.unfinished")
        self.teacher_outputs = self.folder / "lessons"
        self._checkpoint = self.folder / "checkpoint"

    def open(
        self, teacher_settings: Mapping[str, Any], training_settings: Mapping[str, Any], *, overwrite: bool
    ) -> None:
        """Creates the folder, or resumes the training in it if the settings are the same.

        If they differ, raises, or with `overwrite` deletes the files that depend on the changed settings.
        """
        settings_json = as_json({"version": VERSION, "lessons": teacher_settings, "training": training_settings})
        settings = json.loads(settings_json)
        stored = self._stored_settings() or settings
        make_private(self.folder)
        for part, outdated in (("lessons", [self.teacher_outputs, self._checkpoint]), ("training", [self._checkpoint])):
            new = settings[part]
            old = stored[part]
            changed = [name for name in sorted(new | old) if new.get(name) != old.get(name)]
            if changed and any(map(self._own_files, outdated)) and not overwrite:
                raise ModelError(
                    f"{self.folder} holds a training whose {changed[0]} is {old.get(changed[0])}, and not "
                    f"{new.get(changed[0])}; repeat its command to go on, or pass --overwrite to start again"
                )
            for path in outdated if changed else ():
                self._remove(path)
        with replacing_file(self.folder / _SETTINGS) as fresh:
            fresh.write_bytes(settings_json)
        self._make_files_private()

    def save(self, state: Any, counters: Mapping[str, Any]) -> None:
        with replacing_folder(self._checkpoint) as fresh:
            save_arrays(fresh / _ARRAYS, jax.device_get(jax.tree.leaves(state)))
            (fresh / _NOTES).write_text(json.dumps(counters))
            present = {self._checkpoint / name for name in files_under(self._checkpoint)}
            for path in present - self._own_files(self._checkpoint):  # keeps any files that the user put there
                copy = fresh / path.relative_to(self._checkpoint)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy, follow_symlinks=False)
        self._make_files_private()

    def restore(self, like: Any) -> tuple[Any, dict[str, Any]] | None:
        """Returns the latest checkpoint's state, on the host, and its counters. None if there is no checkpoint."""
        if not self._own_files(self._checkpoint):
            return None
        try:
            arrays = checkpointer().restore(self._checkpoint / _ARRAYS)
            if [array.shape for array in arrays] != [leaf.shape for leaf in jax.tree.leaves(like)]:
                raise ValueError("its arrays have other shapes")
            state = jax.tree.unflatten(jax.tree.structure(like), arrays)
            return state, json.loads((self._checkpoint / _NOTES).read_bytes())
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise ModelError(f"cannot read {self._checkpoint} ({first_line(error)}); delete it to restart") from error

    def clear(self) -> None:
        with contextlib.suppress(OSError):  # the result is safe by now
            self._remove(self.folder)

    def _own_files(self, under: Path) -> set[Path]:
        names = (name for name in files_under(self.folder) if name in _OWN_FILES or _ORBAX_FILE.fullmatch(name))
        return {path for name in names if (path := self.folder / name).is_relative_to(under)}

    def _make_files_private(self) -> None:
        for path in self._own_files(self.folder):
            path.chmod(0o600)

    def _remove(self, folder: Path) -> None:
        """Deletes jaxinfer's own files under `folder`, and the folders that are then empty."""
        for path in self._own_files(folder):
            path.unlink()
        for path in [*sorted(folder.rglob("*"), reverse=True), folder]:
            with contextlib.suppress(OSError):
                path.rmdir()

    def _stored_settings(self) -> dict[str, Any] | None:
        if not self.folder.exists() or (self.folder.is_dir() and not self._own_files(self.folder)):
            return None
        try:
            stored = json.loads((self.folder / _SETTINGS).read_bytes())
        except (OSError, ValueError):
            stored = None
        match stored:
            case {"version": 1, "lessons": dict(), "training": dict()}:
                return stored
        raise ModelError(f"{self.folder} holds no training that this version can go on with; move it, or change --out")
