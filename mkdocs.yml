site_name: meds_lightning
site_description: Train any Lightning model on a MEDS dataset.
strict: true
use_directory_urls: false  # So that site/index.html opens with no server.
exclude_docs: tools/
hooks: [docs/tools/pages.py]
watch: [README.md, configs, examples, meds_lightning]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site asks nothing of any other host.
  palette: {primary: blue grey, accent: blue}
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/tools/signatures.py]
            docstring_options: {ignore_init_summary: true}
            docstring_section_style: list
            inherited_members: true
            line_length: 88
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_attribute_values: false

nav:
  - Home: index.md
  - Tutorials:
      - From MEDS to a scored model: tutorials/first-model.md
      - Your own model: tutorials/own-model.md
      - Pretrain, zero-shot, fine-tune: tutorials/zero-shot.md
  - How to:
      - Get data: data.md
      - Score at a second hospital: how-to/second-hospital.md
      - Train on several tasks: how-to/several-tasks.md
      - Cross-validate: how-to/cross-validation.md
      - Study two hospitals: how-to/two-hospitals.md
      - Compare with boosted trees: how-to/tree-baseline.md
      - Train on a cluster: how-to/cluster.md
      - Move from meds-torch-data: from-meds-torch-data.md
  - Preparing data:
      - inputs.md
      - splits.md
      - preprocessing.md
      - fits.md
      - pooling.md
      - privacy.md
      - inspect.md
      - cache.md
  - Training:
      - options.md
      - batch.md
      - tasks.md
      - fields.md
      - targets.md
      - guard.md
      - evaluation.md
      - command-line.md
      - distributed.md
      - pretraining.md
      - generation.md
  - Trajectories and signals:
      - Trajectories: trajectories.md
      - sepsis-study.md
      - signals.md
  - Reference:
      - glossary.md
      - performance.md
      - CHANGELOG.md.md
  - Python API:
      - All names: api.md
      - api/data.md
      - api/splits.md
      - api/transforms.md
      - api/tasks.md
      - api/fields.md
      - api/models.md
      - api/training.md
      - api/evaluation.md
      - api/generation.md
      - api/trajectories.md
      - api/signals.md
      - api/errors.md
  - For contributors:
      - architecture.md
      - stored-formats.md
