"""MkDocs hooks, for the pages that are no file under docs/: the README, the examples, the API.

Pages link to those by their places in the repository, so that they also work as plain Markdown.
"""

import inspect
import posixpath
import re
from importlib import import_module
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

REPOSITORY = Path(__file__).parents[2]
PACKAGES = ["", ".models", ".evaluation", ".generation", ".trajectories", ".signals", ".errors"]
AT_THE_TOP = {"index.md": "README.md", "CHANGELOG.md.md": "CHANGELOG.md"}
FOLDERS = ["configs", "examples"]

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


def _entry(package, name):
    options = {"members": MEMBERS.get(name, "").split()}
    if name.endswith("Batch"):  # Users read every field of a batch, and never construct one.
        options = {"filters": ["!^_"], "merge_init_into_class": False, "inherited_members": False}
    elif missing := [m for m in options["members"] if not hasattr(getattr(package, name), m)]:
        raise AttributeError(f"{name} has no {missing}. Correct MEMBERS in {__file__}.")
    return f"::: {package.__name__}.{name}\n    options: {options}\n"


def _api(package):
    names = getattr(package, "__all__", None) or dict(inspect.getmembers(package, inspect.isclass))
    entries = [_entry(package, name) for name in sorted(names, key=str.lower)]
    return "\n".join([f"# {package.__name__}\n", f"{package.__doc__.splitlines()[0]}\n", *entries])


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
    for suffix in PACKAGES:
        pages[f"api/meds_lightning{suffix}.md"] = _api(import_module(f"meds_lightning{suffix}"))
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
        markdown = re.sub(
            r"^\| (`(meds_lightning\S*)`)", r"| [\1](api/\2.md)", markdown, flags=re.M
        )
    return markdown if here in FOLDERS else re.sub(r"\]\((?!https?:)([^)#\s]+)", relink, markdown)
