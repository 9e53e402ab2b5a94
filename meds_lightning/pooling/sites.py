"""One site's rows and subjects, and how they compare with the other sites'."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from pathlib import Path

import numpy as np
import polars as pl

from meds_lightning.arrays import Array, Ints, noise
from meds_lightning.cache import Workspace, frame_bytes, map_frame, read_frame
from meds_lightning.errors import DataError
from meds_lightning.events.shift import summarize_rows
from meds_lightning.findings import Finding, Tally
from meds_lightning.fit import comparison
from meds_lightning.fit.fitting import Summaries
from meds_lightning.settings.split_names import ALL
from meds_lightning.source import CodedRows, DatasetFiles, fold
from meds_lightning.source.code_map import CodeMap
from meds_lightning.source.resharding import read_splits
from meds_lightning.source.row_files import RowFile
from meds_lightning.source.sorting import Merge, RunsByFile, count_rows, plan_merges
from meds_lightning.transforms.statistics import merge_codes, summarize_codes


@dataclass(frozen=True)
class SiteShard(Merge):
    """Whole subjects of one site, mapped, and with their new ids if `first_id` is given."""

    code_map: CodeMap | None
    first_id: int | None = None

    def read(self) -> CodedRows:
        rows = self.read_unmapped()
        if self.first_id is not None:
            ids = self.first_id + np.arange(len(rows.timeline.subject_id))
            rows = replace(rows, timeline=replace(rows.timeline, subject_id=ids))
        return self.code_map.apply(rows) if self.code_map else rows

    def read_unmapped(self) -> CodedRows:
        return super().read()


@dataclass(frozen=True)
class Site:
    name: str
    root: Path
    files: DatasetFiles
    shards: list[SiteShard]
    subjects: pl.DataFrame
    """By ascending `original_id`: `shard`, `split`, `n_rows`, and digests of the rows as they are
    `given` and `mapped`."""
    codes: pl.DataFrame
    """What `merge_codes` gives, over all subjects."""
    profile: pl.DataFrame
    findings: list[Finding]


def survey_site(
    name: str,
    root: Path,
    files: DatasetFiles,
    by_file: RunsByFile,
    code_map: CodeMap | None,
    workspace: Workspace,
    executor: Executor,
) -> Site:
    """Read the site's sorted runs once. `workspace` is for this site alone."""
    runs = [run for own in by_file.values() for run in own]
    if not runs:
        raise DataError(f"The files in {root} have no rows. Check what wrote them.")
    counts = count_rows(runs, root)
    splits = read_splits(files, by_file)
    if splits is None or splits.join(counts, on="subject_id", how="semi").is_empty():
        raise DataError(
            f"The site {name!r} has no subject in a split, so none would train or be scored. Add "
            f"{root / 'metadata/subject_splits.parquet'}, with subject_id and split."
        )

    shards = [SiteShard(merge.slices, code_map) for merge in plan_merges(runs, counts)]
    workspace.scratch.mkdir(parents=True)
    kinds = "subjects", "codes", "profile", "changes"
    tasks = {
        tuple(workspace.scratch / f"{kind}-of-{n}" for kind in kinds): partial(_survey, shard, n)
        for n, shard in enumerate(shards)
    }
    workspace.make_groups(tasks, executor, f"Reading {name}")
    of_subjects, of_codes, of_profile, of_changes = zip(*tasks, strict=True)
    subjects = pl.concat(map(read_frame, of_subjects))
    subjects = subjects.join(splits, on="subject_id", how="left", maintain_order="left")
    profile = comparison.merge_profile(list(of_profile)).with_columns(split=pl.lit(ALL))

    tally = Tally().about(name)
    tally.doubt(subjects["split"].null_count(), "subject(s) are in no split")
    tally.doubt(int((subjects["n_rows"] == 0).sum()), "subject(s) lose all rows to the code_map")
    for what, n in pl.concat(map(read_frame, of_changes)).iter_rows():
        tally.note(n, what)
    findings = list(tally.findings())
    if code_map:
        codes = (RowFile(run).codes().to_frame() for run in runs)
        findings += code_map.findings(fold(codes, lambda it: pl.concat(it).unique()).to_series())
    subjects = subjects.filter(pl.col("n_rows") > 0).rename({"subject_id": "original_id"})
    if subjects.is_empty():
        raise DataError(f"The code_map of {name!r} drops every row. Fill in its column 'to'.")
    statistics = merge_codes(Summaries(of_codes, map_frame))
    return Site(name, root, files, shards, subjects, statistics, profile, findings)


def _survey(shard: SiteShard, number: int) -> Iterator[bytes]:
    given = shard.read_unmapped()
    rows = shard.code_map.apply(given) if shard.code_map else given
    ids = rows.timeline.subject_id
    digests = _digests(given)
    subjects = {
        "subject_id": ids,
        "place": np.arange(len(ids)),
        "n_rows": np.diff(rows.timeline.subject_rows),
        "given": digests,
        "mapped": digests if rows is given else _digests(rows),
    }
    yield frame_bytes(pl.DataFrame(subjects).with_columns(shard=number))
    yield frame_bytes(summarize_codes(rows), compressed=False)
    yield summarize_rows(rows, rows)
    changes = shard.code_map.count_changes(given) if shard.code_map else {}
    schema = {"what": pl.String, "n": pl.Int64}
    yield frame_bytes(pl.DataFrame(list(changes.items()), schema, orient="row"))


def _digests(rows: CodedRows) -> Array:
    """For each subject, a hash of its rows in any order."""
    code = rows.codes.hash().to_numpy().take(rows.code)
    value = np.nan_to_num(rows.value, nan=np.inf).view(np.uint32)
    of_rows = noise(noise(rows.timeline.row_times(), "time") ^ code ^ value, "row")
    totals = np.concatenate([np.zeros(1, np.uint64), of_rows.cumsum(dtype=np.uint64)])
    return np.diff(totals[rows.timeline.subject_rows])


def refuse_shared_subjects(sites: Sequence[Site]) -> None:
    """One patient in two sites could train at one and be scored at the other."""
    everyone = pl.concat(site.subjects.with_columns(site=pl.lit(site.name)) for site in sites)
    for digest in ("given", "mapped"):
        twice = everyone.filter(everyone.select("original_id", digest).is_duplicated())
        if len(twice):
            subject = twice["original_id"][0]
            first, second, *_ = twice.filter(original_id=subject)["site"]
            raise DataError(
                f"Subject {subject} has the same id and the same rows in {first!r} and {second!r}, "
                f"and in all {twice['original_id'].n_unique():,} subject(s) are in two sites. One "
                "patient could train and be scored. Keep each subject in one site."
            )


def compare_sites(sites: Sequence[Site]) -> tuple[list[str], bool]:
    """How each site differs from each other, and whether any two have values in other units."""
    lines, has_other_units = [], False
    for (position, first), (other, second) in permutations(enumerate(sites), 2):
        reference = first.codes.with_columns(at_least="n_subjects", at_most="n_subjects")
        reference = reference.drop("n_subjects")
        sizes = {ALL: len(second.subjects)}
        table = comparison.compare(reference, len(first.subjects), second.profile, sizes)
        has_other_units |= bool(comparison.splits_in_other_units(table))
        if other < position:  # The other direction has told what is absent or commoner.
            table = table.filter(pl.col("reason").str.contains("values"))
        found = comparison.describe_codes(table, repr(first.name))
        if found:
            lines += [f"At {second.name!r}:", *(f"  {line}" for line in found)]
    return lines, has_other_units


def renumber(sites: Sequence[Site]) -> list[Site]:
    """The sites with each subject's `subject_id` in the pool: the old one, unless any collides."""
    ids = pl.concat(site.subjects["original_id"] for site in sites)
    if ids.n_unique() == len(ids):
        return [
            replace(site, subjects=site.subjects.with_columns(subject_id="original_id"))
            for site in sites
        ]
    sizes = [_shard_sizes(site) for site in sites]
    start = _unused_range(ids, int(sum(map(np.sum, sizes))))
    renumbered = []
    for site, own in zip(sites, sizes, strict=True):
        firsts = start + own.cumsum() - own
        shards = [replace(it, first_id=int(n)) for it, n in zip(site.shards, firsts, strict=True)]
        new = firsts[site.subjects["shard"].to_numpy()] + site.subjects["place"].to_numpy()
        subjects = site.subjects.with_columns(subject_id=new)
        renumbered.append(replace(site, shards=shards, subjects=subjects))
        start += int(own.sum())
    return renumbered


def _shard_sizes(site: Site) -> Ints:
    """How many ids each shard takes."""
    sizes = np.zeros(len(site.shards), np.int64)
    np.maximum.at(sizes, site.subjects["shard"].to_numpy(), site.subjects["place"].to_numpy() + 1)
    return sizes


def _unused_range(ids: pl.Series, size: int) -> int:
    """The start of a range without any old id, so that a site's own table matches nobody."""
    start = 10 ** len(str(size))
    while ids.is_between(start, start + size - 1).any():
        start = start * 10 if start < 10**17 else start + size
    return start
