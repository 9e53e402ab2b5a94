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
      path: study/saved.ckpt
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
  default_root_dir: study
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: meds_lightning.models.SignalClassifier
  init_args:
    width: 2
    dropout: 0.0
    learning_rate: 0.003
    weight_decay: 0.05
data:
  class_path: meds_lightning.signals.SignalDataModule
  init_args:
    data_dir: sources/study
    pattern: sub-{subject}/run-{run}.npy
    time_axis: 0
    header: null
    index_column: null
    window: 4
    stride: null
    patches: null
    split: null
    tasks:
      ill:
        class_path: meds_lightning.Labels
        init_args:
          path: sources/study/participants.tsv
          column: ill
    cache_dir: study/cache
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
