# lightning.pytorch==2.6.6
seed_everything: 5
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: false
  callbacks:
  - class_path: tests.stored.runs.SaveMidEpoch
    init_args:
      path: tasks/saved.ckpt
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: null
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: tasks
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: meds_lightning.MEDSClassifier
  init_args:
    width: 2
    dropout: 0.0
    learning_rate: 0.003
    weight_decay: 0.05
data:
  class_path: meds_lightning.MEDSDataModule
  init_args:
    data_dir: sources/events
    task_labels_dir: null
    split:
      class_path: meds_lightning.TemporalSplit
      init_args:
        tuning_from: '2021-09-01'
        held_out_from: '2022-01-01'
        gap: null
    transforms: null
    normalization: null
    unknown_codes: null
    fitted_from: null
    code_map: null
    fit_in_checkpoint: true
    train_fraction: 1.0
    subset_seed: 0
    max_history: 3y
    max_seq_len: 12
    min_seq_len: 0
    batch_mode: SM
    seq_sampling_strategy: null
    eval_seq_sampling_strategy: null
    step_through_stride: null
    step_through_overlap: null
    static_inclusion_mode: include
    padding_side: right
    pad_to_multiple_of: 1
    include_numeric_value: true
    include_time_delta: true
    include_time: false
    group_by_length: false
    tasks:
      flag: sources/events/labels
      grade:
        class_path: meds_lightning.Labels
        init_args:
          path: sources/tasks.parquet
          column: grade
      end:
        class_path: meds_lightning.Survival
        init_args:
          path: sources/tasks.parquet
          time: last
          observed: died
    fields:
      age:
        class_path: meds_lightning.TokenAge
        init_args: {}
      visit:
        class_path: meds_lightning.VisitIndex
        init_args:
          start: ^C1$
      unit:
        class_path: meds_lightning.Column
        init_args:
          name: unit
          min_subjects: 2
      grid:
        class_path: meds_lightning.Grid
        init_args:
          step: 30d
          n_steps: 2
          codes: ^C[12]$
          aggregate: last
    draws: null
    cache_dir: tasks/cache
    batch_size: 4
    drop_last: false
    seed: null
    num_workers: 0
    pin_memory: null
    persistent_workers: false
    prefetch_factor: null
    test_split: held_out
    predict_split: held_out
    batch_transform: null
    executor: null
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null
