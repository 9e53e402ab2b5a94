"""MkDocs hooks, for the pages that are no file under docs/: the README, the examples, the API.

Pages link to those by their places in the repository, so that they also work as plain Markdown.
"""

import posixpath
import re
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from mkdocs.structure.files import File, InclusionLevel

REPOSITORY = Path(__file__).parents[2]
AT_THE_TOP = {"index.md": "README.md", "CHANGELOG.md.md": "CHANGELOG.md"}
FOLDERS = ["configs", "examples"]


class Topic(NamedTuple):
    """A page of the reference, with its names in the order in which a user meets them."""

    title: str
    package: str
    names: str


TOPICS = {
    "data": Topic(
        "The DataModule and its batch", "meds_lightning", "MEDSDataModule MEDSBatch MEDSDataset"
    ),
    "splits": Topic(
        "Splits", "meds_lightning", "PredefinedSplit PatientSplit KFoldSplit TemporalSplit Split"
    ),
    "transforms": Topic(
        "Transforms and the vocabulary",
        "meds_lightning",
        "SortEvents DropCodes RollUpCodes FilterRareCodes ClipOutliers QuantileBins "
        "TimeGapTokens AgeTokens TimelineTokens Transform Vocabulary",
    ),
    "tasks": Topic(
        "Tasks and draws", "meds_lightning", "Labels Survival ByClass ByGroup ByLength Draws"
    ),
    "fields": Topic(
        "Fields and targets",
        "meds_lightning",
        "TokenAge VisitIndex Column Grid NextOccurrence Field Target",
    ),
    "models": Topic(
        "Reference models",
        "meds_lightning",
        "MEDSClassifier CausalClassifier NextCodeModel CausalLM CausalLMClassifier "
        "TimeToEventModel TimeToEventHead SignalClassifier",
    ),
    "training": Topic(
        "Training and predicting",
        "meds_lightning",
        "mean_over_ranks PretrainedWeights MEDSPredictionWriter Embeddings MEDSEncoder MEDSCLI",
    ),
    "evaluation": Topic("Evaluation", "meds_lightning.evaluation", "evaluate"),
    "generation": Topic("Generation", "meds_lightning.generation", "Futures"),
    "trajectories": Topic(
        "Trajectories",
        "meds_lightning.trajectories",
        "TrajectoryDataModule TrajectoryBatch "
        "Feature Indicator Age Total InfusionRate Sofa Derived Action Infusion "
        "MortalityReward ReadmissionReward SofaReward CompositeReward Reward "
        "PatientTrajectory EHRDataset to_d3rlpy BehaviorCloning BehaviorPolicy",
    ),
    "signals": Topic(
        "Signals",
        "meds_lightning.signals",
        "SignalDataModule SignalBatch SignalDataset MeshPatches SignalEncoder",
    ),
    "errors": Topic(
        "Errors and warnings",
        "meds_lightning.errors",
        "Refusal SettingError DataError MissingPathError CacheError MismatchError "
        "MissingExtraError MEDSWarning LeakageWarning ShiftWarning DataWarning SettingWarning",
    ),
}

_DATA_MODULE = (
    "from_config load_from_checkpoint prepare_data setup dataset train_dataset val_dataset "
    "test_dataset predict_dataset train_dataloader val_dataloader test_dataloader "
    "predict_dataloader"
)
_DATASET = "schema_df labels_df set_epoch collate get_dataloader"
MEMBERS = {
    "BehaviorCloning": "forward act",
    "BehaviorPolicy": "fit predict_proba propensities",
    "CausalClassifier": "forward",
    "CausalLM": "forward next_logits save_pretrained",
    "CausalLMClassifier": "forward",
    "Derived": "compute",
    "Draws": "counts",
    "EHRDataset": "copy_with with_rewards to_d3rlpy",
    "Embeddings": "forward",
    "Field": "per causal compute",
    "MEDSClassifier": "forward predict_step",
    "MEDSDataModule": "vocab_size vocabulary num_classes classes class_counts task_info field_info "
    f"fit_split save_fit shift summary tabulate {_DATA_MODULE}",
    "MEDSDataset": f"has_task_index has_task_labels load_subject_data {_DATASET}",
    "MEDSEncoder": "encode",
    "NextCodeModel": "forward next_logits",
    "PatientTrajectory": "n_steps truncated copy_with with_rewards",
    "Reward": "compute shape",
    "SignalClassifier": "forward",
    "SignalDataModule": "n_patches patches subjects runs run_names num_classes classes task_info "
    + _DATA_MODULE,
    "SignalDataset": _DATASET,
    "SignalEncoder": "forward",
    "Split": "assign",
    "TrajectoryDataModule": "state_dim feature_names action_names action_sizes action_edges "
    f"episodes save_fit {_DATA_MODULE}",
    "TimeToEventHead": "forward log_hazards",
    "TimeToEventModel": "forward hidden_states predict_step",
    "Transform": "apply summarize merge tokens",
    "Vocabulary": "decode denormalize to_frame",
}
"""The members that are a promise to users. The rest serve the package's other layers."""

_NEVER_CONSTRUCTED = {"MEDSDataset", "Vocabulary"}
_BATCH_OPTIONS = {
    "filters": ["!^_", "!_tensors$", "!^token_windows$"],
    "inherited_members": ["training", "keys", "items", "to", "pin_memory"],
    "members_order": "source",
    "merge_init_into_class": False,
}
"""Users read every field of a batch, and never construct one."""


def _entry(package, name):
    members = MEMBERS.get(name, "").split()
    found = resolve_name(f"{package}:{name}")
    missing = [member for member in members if not hasattr(found, member)]
    if missing:
        raise AttributeError(f"{name} has no {missing}. Correct MEMBERS in {__file__}.")
    if name.endswith("Batch"):
        options = _BATCH_OPTIONS
    else:
        # With no member chosen, mkdocstrings would still show all the inherited ones.
        options = {"members": members, "inherited_members": bool(members)}
        options["merge_init_into_class"] = name not in _NEVER_CONSTRUCTED
    return f"::: {package}.{name}\n    options: {options}\n"


def _api(topic):
    entries = [_entry(topic.package, name) for name in topic.names.split()]
    return "\n".join([f"# {topic.title}\n", f"Import from `{topic.package}`.\n", *entries])


def _contents():
    """Every name of the reference, as a link under its topic."""
    lines = ["## By topic", "", "| Topic | Names |", "|---|---|"]
    for page, topic in TOPICS.items():
        links = [
            f"[`{name}`](api/{page}.md#{topic.package}.{name})" for name in topic.names.split()
        ]
        lines.append(f"| [{topic.title}](api/{page}.md) | {', '.join(links)} |")
    return "\n".join(lines)


def _listings():
    """A page for each file outside docs/ that a page may link to."""
    yield "LICENSE.md", f"# Licence\n\n{(REPOSITORY / 'LICENSE').read_text()}"
    for folder in FOLDERS:
        paths = sorted((REPOSITORY / folder).glob("[!.]*.*"))
        links = "".join(f"- [{path.name}](../{folder}/{path.name})\n" for path in paths)
        yield f"{folder}.md", f"# {folder}/\n\n{links}"
        for path in paths:
            name = f"{folder}/{path.name}"
            yield f"{name}.md", f"# {name}\n\n````{path.suffix[1:]}\n{path.read_text()}````\n"


def on_files(files, config):
    pages = {page: (REPOSITORY / name).read_text() for page, name in AT_THE_TOP.items()}
    for page, topic in TOPICS.items():
        pages[f"api/{page}.md"] = _api(topic)
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    for name, text in _listings():
        files.append(
            File.generated(config, name, content=text, inclusion=InclusionLevel.NOT_IN_NAV)
        )
    return files


def on_page_markdown(markdown, page, **_):
    """Turn each link's place in the repository into its place in the site."""
    here = posixpath.dirname(page.file.src_uri)
    origin = "" if page.file.src_uri in AT_THE_TOP else f"docs/{here}"

    def relink(link):
        target = posixpath.normpath(posixpath.join(origin, link[1]))
        target = target.removeprefix("docs/") if target.startswith("docs/") else f"{target}.md"
        return "](" + posixpath.relpath(target.replace("README.md", "index"), here or ".")

    if page.file.src_uri == "api.md":
        markdown = markdown.replace("<!-- topics -->", _contents())
    return markdown if here in FOLDERS else re.sub(r"\]\((?!https?:)([^)#\s]+)", relink, markdown)
