# One model for four tasks, from the first 48 hours of an ICU stay (PhysioNet/CinC Challenge 2012).
#   meds-lightning fit --config configs/physionet2012_tasks.yaml
#   meds-lightning test --config configs/physionet2012_tasks.yaml --ckpt_path runs/tasks/best.ckpt
data:
  class_path: MEDSDataModule
  init_args:
    data_dir: data/physionet2012
    tasks:
      mortality: data/physionet2012/labels/mortality
      sofa: data/physionet2012/labels/sofa
      stay_band: data/physionet2012/labels/stay_band
      stay_days: data/physionet2012/labels/stay_days
    cache_dir: .cache/physionet2012
    transforms:
      - class_path: SortEvents
      - class_path: ClipOutliers
    max_seq_len: 1024
    batch_size: 64
model: MEDSClassifier
trainer:
  max_epochs: 10
  default_root_dir: runs/tasks
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        dirpath: runs/tasks
        filename: best
        enable_version_counter: false
        monitor: val/mortality/auroc
        mode: max
