# An embedding of each mortality label, from the model of time_to_event.yaml.
#   meds-lightning embed -c configs/time_to_event_embed.yaml
ckpt_path: runs/time_to_event/best.ckpt
output_path: runs/time_to_event/embeddings.parquet
data:
  class_path: MEDSDataModule
  init_args:
    data_dir: data/physionet2012
    task_labels_dir: data/physionet2012/labels/mortality
    cache_dir: .cache/physionet2012
    fitted_from: runs/time_to_event/best.ckpt
    predict_split: all  # The probe trains on the rows whose split is train.
model:
  class_path: TimeToEventModel
  init_args:
    edges: [1h, 3h, 6h, 12h, 1d]
trainer:
  logger: false
