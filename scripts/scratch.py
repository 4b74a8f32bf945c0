"""Generates the model files that measure.py needs, ahead of their use where that does no harm."""

import shutil
import subprocess
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

# The largest file fits in this much free space.
ROOM_BYTES = 24e9
# The folder may be in memory, so nothing is made ahead of time while it holds more than this.
AHEAD_BYTES = 36e9


@dataclass(frozen=True)
class Synth:
    """A catalogue model with generated weights, whole or cut to its first layers."""

    model: str
    kind: str
    layers: int | None = None

    def __str__(self) -> str:
        return f"{self.model}.{self.kind}"


class Scratch:
    """One thread makes the files, in the order in which they are asked for."""

    def __init__(self, qgemv: str, folder: Path) -> None:
        self.qgemv, self.folder = qgemv, folder
        self.thread = ThreadPoolExecutor(1)
        self.queued: list[Future[None]] = []

    def get(self, file: Synth) -> Path:
        """The file's path, once it is complete."""
        if not self.path(file).exists():
            self.pause()
            if not self.path(file).exists() and not self.has_room():
                self.keep_only([])
            self.make(file)
        return self.path(file)

    def prepare(self, files: Iterable[Synth]) -> None:
        """Starts to make these in the background, as far as there is room."""
        self.queued += [self.thread.submit(self.make_ahead, file) for file in files]

    def pause(self) -> None:
        """Returns when nothing runs in the background. `get` makes whatever was not begun."""
        wait([job for job in reversed(self.queued) if not job.cancel()])
        self.queued.clear()

    def keep_only(self, files: Iterable[Synth]) -> None:
        for path in set(self.folder.glob("*.gguf")) - set(map(self.path, files)):
            path.unlink()

    def path(self, file: Synth) -> Path:
        return self.folder / f"{file}.{file.layers or 'all'}.gguf"

    def has_room(self) -> bool:
        return shutil.disk_usage(self.folder).free > ROOM_BYTES

    def make_ahead(self, file: Synth) -> None:
        held = sum(path.stat().st_size for path in self.folder.glob("*.gguf"))
        if held < AHEAD_BYTES and self.has_room():
            self.make(file, "nice", "-n19")

    def make(self, file: Synth, *prefix: str) -> None:
        if self.path(file).exists():
            return
        partial = self.path(file).with_suffix(".partial")
        cut = [f"--layers={file.layers}"] if file.layers else []
        words = ["synth", file.model, f"--type={file.kind}", *cut, "-o", str(partial)]
        subprocess.run([*prefix, self.qgemv, *words], stdout=subprocess.DEVNULL, check=True)
        partial.rename(self.path(file))
