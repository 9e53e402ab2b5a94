# `make demo`: in-hospital death, from the first day of each admission of the synthetic cohort.
data:
  class_path: MEDSDataModule
  init_args:
    data_dir: runs/demo/cohort
    task_labels_dir: runs/demo/cohort/labels/mortality
    transforms:
      - class_path: SortEvents
    max_seq_len: 128
    batch_size: 64
model: MEDSClassifier
trainer:
  max_epochs: 8
  devices: 1
  default_root_dir: runs/demo
  log_every_n_steps: 10
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        dirpath: runs/demo
        filename: best
        enable_version_counter: false
        monitor: val/auroc
        mode: max
