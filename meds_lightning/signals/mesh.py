"""Patches that are built on a subject's cortical surfaces."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from meds_lightning.arrays import Array, Ints, noise, offsets
from meds_lightning.errors import DataError, MissingPathError, SettingError
from meds_lightning.settings.arguments import import_extra, whole
from meds_lightning.settings.recipes import Recipe, stored_as
from meds_lightning.signals.clustering import cluster
from meds_lightning.signals.recordings import Cortex, reading

_HEMISPHERE = re.compile(r"\{hemi(?:sphere)?\}")
_SPELLINGS = {"L": ("L", "lh", "left"), "R": ("R", "rh", "right")}
_STRUCTURES = {"CortexLeft": "L", "CortexRight": "R"}


@stored_as("meds_lightning.signals.MeshPatches", "mesh_pattern n_patches seed")
@dataclass(frozen=True)
class MeshPatches(Recipe):
    """Patches of neighbouring vertices, from the first training subject's GIFTI surfaces.

    Distances are straight lines, so only on a sphere or an inflated surface does no patch reach
    across a sulcus.

    Args:
        mesh_pattern: The surfaces' path, absolute or below data_dir. `{hemi}` stands for L and R
            (or lh and rh, or left and right), and `{subject}`, if it is there, for that subject.
        n_patches: The total number of patches. The hemispheres share it in proportion to their
            channels.
        seed: Chooses the vertex that the sampling starts from.
    """

    mesh_pattern: str
    n_patches: int
    seed: int = 0

    def __post_init__(self) -> None:
        given: object = self.mesh_pattern
        if not isinstance(given, str | Path) or not _HEMISPHERE.search(str(given)):
            raise SettingError(
                f"mesh_pattern={given!r} is not valid: use a path with {{hemi}} in place of L and "
                "R, such as '{subject}/{subject}.{hemi}.inflated.surf.gii'."
            )
        object.__setattr__(self, "mesh_pattern", str(given))
        whole("n_patches", self.n_patches, 1)
        whole("seed", self.seed)

    def find_surfaces(self, root: Path, subject: str) -> dict[str, Path]:
        """The file of each hemisphere, or where it is expected."""

        def path(hemisphere: str) -> Path:
            around = _HEMISPHERE.sub(hemisphere, self.mesh_pattern).split("{subject}")
            return root / Path(subject.join(around)).expanduser()

        candidates = {side: [*map(path, names)] for side, names in _SPELLINGS.items()}
        return {s: next(filter(Path.exists, paths), paths[0]) for s, paths in candidates.items()}

    def cut_patches(
        self, cortices: Sequence[Cortex], surfaces: Mapping[str, Path], run: Path
    ) -> Ints:
        """The patch of each channel of these cortices. None spans two hemispheres."""
        sizes = [len(cortex.vertices) for cortex in cortices]
        if not len(sizes) <= self.n_patches <= sum(sizes):
            raise SettingError(
                f"n_patches={self.n_patches} is not valid: use {len(sizes)} to {sum(sizes):,}, "
                f"the numbers of hemispheres and of cortical channels in {run}."
            )
        shares = [self.n_patches]
        if len(sizes) == 2:
            first = min(max(round(self.n_patches * sizes[0] / sum(sizes)), 1), self.n_patches - 1)
            shares = [first, self.n_patches - first]
        parts = []
        for cortex, share, offset in zip(cortices, shares, offsets(shares), strict=False):
            points = _read_points(surfaces[cortex.hemisphere], cortex, run)
            start = int(noise(cortex.vertices, "patches", self.seed, cortex.hemisphere).argmin())
            parts.append(offset + cluster(points, share, start))
        return np.concatenate(parts)


def _read_points(path: Path, cortex: Cortex, run: Path) -> Array:
    """Where the channels of a cortex lie."""
    if not path.is_file():
        raise MissingPathError(
            f"{path} does not exist, and MeshPatches needs this surface of the first training "
            "subject. Check mesh_pattern, where only {subject} and {hemi} are placeholders."
        )
    gifti = import_extra("nibabel.gifti", "neuro")
    with reading(path, "GIFTI"):
        image = gifti.GiftiImage.from_filename(path)
        arrays = image.get_arrays_from_intent("NIFTI_INTENT_POINTSET")
    if len(arrays) != 1 or arrays[0].data.shape != (cortex.n_surface_vertices, 3):
        found = f"{len(arrays[0].data):,} vertices" if len(arrays) == 1 else "no one set of points"
        raise DataError(
            f"{path} has {found}, and {run} lies on a surface of {cortex.n_surface_vertices:,}. "
            "Point mesh_pattern at .surf.gii files of the runs' own resolution."
        )
    structure = {**image.meta, **arrays[0].meta}.get("AnatomicalStructurePrimary", "")
    if _STRUCTURES.get(structure, cortex.hemisphere) != cortex.hemisphere:
        raise DataError(f"{path} says that it is {structure}, unlike its name. Check the two.")
    points = arrays[0].data[cortex.vertices]
    if not np.isfinite(points).all():
        raise DataError(f"{path} has coordinates that are not finite. Make the surface again.")
    return points
