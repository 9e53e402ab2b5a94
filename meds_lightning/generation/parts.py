"""The unit of work: a range of futures that are drawn together and stored together.

Future k of sample s has the number `s * n_futures + k`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from meds_lightning.arrays import Array, Ints, digest
from meds_lightning.cache import OWNER, Access, ArrayFile, array_content, write_atomically
from meds_lightning.errors import CacheError


class Part(NamedTuple):
    """Three arrays with an entry for each future, and then their decoded rows."""

    reason: Array
    risk: Array
    """What the future adds to the estimate, from 0 to 1."""
    n_tokens: Ints
    bounds: Ints
    """Future i has the rows `bounds[i]` to `bounds[i + 1]`."""
    code: Array
    time: Ints
    value: Array


@dataclass(frozen=True)
class Parts:
    """A folder with a file for each part that is done, named for its range."""

    folder: Path
    n_futures: int
    """Of all samples together."""
    access: Access = OWNER

    def write(self, futures: range, part: Part) -> None:
        content = array_content(part._asdict(), {"digest": digest(*part)})
        write_atomically(self._path(futures), content, self.access)

    def done(self) -> list[range]:
        names = (path.stem.split("-") for path in self.folder.glob("*-*.safetensors"))
        return [range(*ends) for ends in sorted(tuple(map(int, name)) for name in names)]

    def missing(self, size: int) -> list[range]:
        """The futures that no part has, cut at the multiples of `size`."""
        found, first = [], 0
        for done in (*self.done(), range(self.n_futures, self.n_futures)):
            if first < done.start:
                cuts = first, *range((first // size + 1) * size, done.start, size), done.start
                found += [range(*ends) for ends in pairwise(cuts)]
            first = max(first, done.stop)
        return found

    def once_each(self) -> Iterator[tuple[range, range]]:
        """Each part, and those of its futures that no earlier one has. Rival jobs may overlap."""
        first = 0
        for done in self.done():
            if first < done.stop:
                yield done, range(first, done.stop)
                first = done.stop

    def read(self, futures: range) -> Part:
        file = ArrayFile.map(self._path(futures))
        if file.arrays.keys() == set(Part._fields):
            part = Part(**file.arrays)
            if file.facts in (None, {"digest": digest(*part)}):  # Earlier releases wrote none.
                return part
        raise CacheError(f"{self._path(futures)} is damaged. Run again to draw its futures anew.")

    def discard_damaged(self) -> None:
        """Delete the parts that cannot be read, so that they are drawn again."""
        for futures in self.done():
            try:
                self.read(futures)
            except CacheError:
                self._path(futures).unlink()

    def _path(self, futures: range) -> Path:
        return self.folder / f"{futures.start}-{futures.stop}.safetensors"
