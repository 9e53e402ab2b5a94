# In-hospital death from the first 48 hours of an ICU stay (PhysioNet/CinC Challenge 2012).
#   meds-lightning fit --config configs/physionet2012.yaml
#   meds-lightning test --config configs/physionet2012.yaml --ckpt_path runs/physionet2012/best.ckpt
data:
  class_path: MEDSDataModule
  init_args:
    data_dir: data/physionet2012
    task_labels_dir: data/physionet2012/labels/mortality
    cache_dir: .cache/physionet2012
    transforms:
      - class_path: SortEvents
      - class_path: ClipOutliers
    max_seq_len: 1024
    batch_size: 64
model: MEDSClassifier
trainer:
  max_epochs: 10
  default_root_dir: runs/physionet2012
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        dirpath: runs/physionet2012
        filename: best
        enable_version_counter: false
        monitor: val/auroc
        mode: max
