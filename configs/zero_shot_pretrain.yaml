# Next-token pretraining on the synthetic cohort, with no labels. zero_shot.yaml uses the result.
#   meds-lightning synthesize runs/demo/cohort
#   meds-lightning fit -c configs/zero_shot_pretrain.yaml
data:
  class_path: MEDSDataModule
  init_args:
    data_dir: runs/demo/cohort
    transforms:
      - class_path: SortEvents
      - class_path: QuantileBins
        init_args: {n_bins: 5}
      - class_path: TimeGapTokens
      - class_path: TimelineTokens
    seq_sampling_strategy: balanced_random
    static_inclusion_mode: omit
    max_seq_len: 96
    batch_size: 16
model: NextCodeModel
trainer:
  max_epochs: 30
  devices: 1
  default_root_dir: runs/zero_shot
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        dirpath: runs/zero_shot
        filename: best
        monitor: val/loss
        enable_version_counter: false
