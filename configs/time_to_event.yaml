# Pretraining on the time to each binned value's next occurrence, and a few-shot probe of it.
#   meds-lightning fit -c configs/time_to_event.yaml
#   meds-lightning embed -c configs/time_to_event_embed.yaml
#   python examples/few_shot.py configs/time_to_event_embed.yaml runs/time_to_event/embeddings.parquet
data:
  class_path: MEDSDataModule
  init_args:
    data_dir: data/physionet2012
    cache_dir: .cache/physionet2012
    transforms:
      - class_path: SortEvents
      - class_path: QuantileBins
        init_args: {n_bins: 10}
    fields:
      next:
        class_path: NextOccurrence
    max_seq_len: 256
    batch_size: 16
model:
  class_path: TimeToEventModel
  init_args:
    edges: [1h, 3h, 6h, 12h, 1d]  # These records last two days.
trainer:
  max_epochs: 2
  gradient_clip_val: 1.0
  default_root_dir: runs/time_to_event
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        dirpath: runs/time_to_event
        filename: best
        monitor: val/loss
        enable_version_counter: false
