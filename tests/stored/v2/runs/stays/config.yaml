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
      path: stays/saved.ckpt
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
  default_root_dir: stays
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: meds_lightning.trajectories.BehaviorCloning
  init_args:
    width: 2
    learning_rate: 0.003
data:
  class_path: meds_lightning.trajectories.TrajectoryDataModule
  init_args:
    data_dir: sources/stays
    features:
      sofa: ^HR
      fluid:
        class_path: meds_lightning.trajectories.Feature
        init_args:
          codes: ^FLUID
          aggregate: max
          carry_forward: true
          mask: true
          lookback: 2h
          valid: null
      ill:
        class_path: meds_lightning.trajectories.Indicator
        init_args:
          codes: ^DIAGNOSIS
      age:
        class_path: meds_lightning.trajectories.Age
        init_args: {}
    actions:
      fluid:
        class_path: meds_lightning.trajectories.Action
        init_args:
          codes: ^FLUID
          bins: 3
          aggregate: sum
      drug:
        class_path: meds_lightning.trajectories.Infusion
        init_args:
          codes: //A$
          bins:
          - 0.0
          - 40.0
          measure: amount
          start: ^INFUSION_START//
          end: ^INFUSION_END//
          link: order_id
    reward:
      class_path: meds_lightning.trajectories.CompositeReward
      init_args:
        components:
        - - class_path: meds_lightning.trajectories.MortalityReward
            init_args:
              within: null
              assume_follow_up: false
          - 1.0
        - - class_path: meds_lightning.trajectories.ReadmissionReward
            init_args:
              window: 30d
              assume_follow_up: false
          - 2.0
        - - class_path: meds_lightning.trajectories.SofaReward
            init_args:
              feature: null
              clip: 5.0
          - 0.5
    episode_start: ^HOSPITAL_ADMISSION
    episode_end: ^HOSPITAL_DISCHARGE
    death_codes: ^MEDS_DEATH|//DIED$
    step: 4h
    max_steps: null
    normalize: true
    window: 4
    stride: null
    discount: 0.9
    split: null
    cohort: null
    fitted_from: null
    code_map: null
    fit_in_checkpoint: true
    cache_dir: stays/cache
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
