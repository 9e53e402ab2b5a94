"""The pooled dataset, which appears whole or not at all."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import meds
import polars as pl
import pyarrow.parquet as pq

from meds_lightning.cache import Workspace
from meds_lightning.cache.workspace import run_all
from meds_lightning.errors import DataError, MismatchError, SettingError, ShiftWarning
from meds_lightning.events.original_ids import ORIGINAL_IDS
from meds_lightning.findings import ALL, Finding
from meds_lightning.pooling.labels import label_files, pool_labels
from meds_lightning.pooling.sites import (
    Site,
    compare_sites,
    refuse_shared_subjects,
    renumber,
    survey_site,
)
from meds_lightning.source import DatasetFiles, find_dataset_files, resharding
from meds_lightning.source.code_map import CodeMap
from meds_lightning.source.columns import Columns
from meds_lightning.source.files import parquet_columns, read_table
from meds_lightning.source.modifiers import FOLDED, Modifiers
from meds_lightning.source.shards import times_are_zoned
from meds_lightning.source.sorting import tally_of

_CODE_SCHEMA = pl.Schema(
    {"code": pl.String(), "description": pl.String(), "parent_codes": pl.List(pl.String)}
)


@dataclass(frozen=True)
class Pooled:
    sites: list[Site]
    findings: list[Finding]

    @property
    def is_renumbered(self) -> bool:
        return self.sites[0].shards[0].first_id is not None


def pool(
    roots: Mapping[str, Path], out: Path, code_maps: Mapping[str, Path], accepts_shift: bool = False
) -> Pooled:
    """Write the sites, which are given by name, as one dataset. No source is changed."""
    _check_sites(roots, code_maps)
    files = {name: find_dataset_files(root) for name, root in roots.items()}
    maps = {name: CodeMap.read(path) for name, path in code_maps.items()}
    modifiers, shards = _choose_modifiers(files)
    private = [*shards, *(path for root in roots.values() for path in label_files(root))]

    with resharding.staged(out, list(roots.values()), private) as (folder, workspace, executor):
        by_file = resharding.sort_files(list(shards), workspace, executor, shards)
        sites = []
        for number, (name, root) in enumerate(roots.items()):
            runs = {path: by_file[path] for path in files[name].shards.values() if path in by_file}
            own = Workspace(workspace.root / f"site-{number}")
            sites.append(survey_site(name, root, files[name], runs, maps.get(name), own, executor))
        refuse_shared_subjects(sites)
        findings = _compare(sites, accepts_shift)
        tally = tally_of(by_file)
        schema = resharding.common_schema(by_file)
        resharding.refuse_lossy_types(by_file, schema)

        sites = renumber(sites)
        pool_labels(sites, folder, tally)
        _write_metadata(sites, modifiers, folder)
        data = folder / meds.data_subdirectory
        data.mkdir()
        write = partial(resharding.write_shard, schema=schema, zoned=bool(times_are_zoned(tally)))
        parts = enumerate(shard for site in sites for shard in site.shards)
        tasks = [partial(write, shard, data / f"{number:05}.parquet") for number, shard in parts]
        run_all(tasks, executor, "Writing")
    findings += [finding for site in sites for finding in site.findings]
    return Pooled(sites, [*findings, *tally.findings()])


def _check_sites(roots: Mapping[str, Path], code_maps: Mapping[str, Path]) -> None:
    if len(roots) < 2:
        raise SettingError("pool needs two sites or more, each as NAME=PATH.")
    if ALL in roots:
        raise SettingError(f"No site can be called {ALL!r}, which names all subjects. Rename it.")
    unknown = sorted(code_maps.keys() - roots.keys())
    if unknown:
        raise SettingError(f"--code_map names {unknown[0]!r}. Use one of the sites, {list(roots)}.")


def _choose_modifiers(
    sites: Mapping[str, DatasetFiles],
) -> tuple[list[str], dict[Path, tuple[str, ...]]]:
    """The pool's modifiers, and for each shard those to fold into its codes.

    Each site is read as a fit of the pool will read it, so they must have one list between them.
    """
    declared = {
        name: Modifiers.of(files.about_file, partial(_has_column, files))
        for name, files in sites.items()
    }
    lists = {name: list(own.names) for name, own in declared.items() if own.names}
    pooled = next(iter(lists.values()), [])
    if any(names != pooled for names in lists.values()):
        raise DataError(
            f"The sites have different code modifiers: {lists}. Give them the same "
            "code_modifier_columns in dataset.json, or none at a site that lacks a column."
        )
    by_shard: dict[Path, tuple[str, ...]] = {}
    for name, files in sites.items():
        own = declared[name].following(pooled, partial(_has_column, files))
        by_shard |= dict.fromkeys(files.shards.values(), own.to_fold)
    return pooled, by_shard


def _has_column(files: DatasetFiles, name: str) -> bool:
    return any(name in parquet_columns(path) for path in files.shards.values())


def _compare(sites: Sequence[Site], accepts_shift: bool) -> list[Finding]:
    lines, has_other_units = compare_sites(sites)
    text = "\n  ".join(["The sites are unlike each other:", *lines])
    text += "\nRename codes and convert units with --code_map SITE=FILE."
    if has_other_units and not accepts_shift:
        raise MismatchError(
            f"{text} One code would hold values in two units. To go on regardless, pass "
            "--accept shift."
        )
    text += " A model can tell the sites apart by what remains, so score each site alone too."
    return [Finding("site_shift", ALL, None, text, ShiftWarning)] if lines else []


def _write_metadata(sites: Sequence[Site], modifiers: list[str], out: Path) -> None:
    subjects = pl.concat(site.subjects.with_columns(site=pl.lit(site.name)) for site in sites)
    subjects = subjects.sort("subject_id")
    splits = out / meds.subject_splits_filepath
    splits.parent.mkdir(parents=True)
    table = subjects.select("subject_id", "split").drop_nulls().to_arrow()
    pq.write_table(table.cast(meds.SubjectSplitSchema.schema()), splits)
    subjects.select("subject_id", "site").write_parquet(splits.with_name("sites.parquet"))
    originals = subjects.select("subject_id", "site", "original_id")
    originals.write_parquet(splits.with_name(ORIGINAL_IDS))

    # The first site that says something of a code decides.
    codes = pl.concat(map(_described_codes, sites), how="diagonal")
    codes = codes.group_by("code").agg(pl.all().drop_nulls().first()).sort("code")
    table = codes.to_arrow(compat_level=pl.CompatLevel.oldest())
    pq.write_table(table.cast(meds.CodeMetadataSchema.schema()), out / meds.code_metadata_filepath)
    about: dict[str, object] = {
        "dataset_name": " + ".join(site.name for site in sites),
        "etl_name": "meds-lightning pool",
        "meds_version": meds.__version__,
    }
    if modifiers:  # Through a fit of the pool, they reach each site's own files.
        about[FOLDED] = modifiers
    (out / meds.dataset_metadata_filepath).write_text(json.dumps(about))


def _described_codes(site: Site) -> pl.DataFrame:
    """The codes that the site has rows of, with what its own metadata says of those names."""
    frames = [pl.DataFrame(schema=_CODE_SCHEMA), site.codes.select("code")]
    if site.files.codes_file:
        file = Columns(site.files.codes_file, read_table(site.files.codes_file, ["code"]))
        names = [name for name in _CODE_SCHEMA if name in file.table.column_names]
        if "code" in names:
            given = pl.DataFrame([file.anything(name) for name in names])
            given = given.cast({name: _CODE_SCHEMA[name] for name in names}, strict=False)
            frames.append(given.join(frames[1], on="code", how="semi"))
    return pl.concat(frames, how="diagonal")
