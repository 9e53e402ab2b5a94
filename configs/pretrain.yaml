# A small Llama, pretrained on all of the MIMIC-IV demo. It needs the `hf` extra.
# finetune.yaml continues from its checkpoint, and docs/pretraining.md explains each choice.
#   meds-lightning fit -c configs/pretrain.yaml
#   meds-lightning test -c configs/pretrain.yaml --ckpt_path runs/pretrain/checkpoints/best.ckpt
data:
  class_path: MEDSDataModule
  init_args:
    data_dir: data/mimic_iv_demo
    cache_dir: .cache/mimic_iv_demo
    transforms:
      - class_path: SortEvents
      - class_path: RollUpCodes
        init_args: {codes: ^DIAGNOSIS, min_subjects: 10}
      - class_path: FilterRareCodes
        init_args: {min_subjects: 10, keep: ^MEDS_}
      - class_path: QuantileBins
        init_args: {n_bins: 10}
      - class_path: TimeGapTokens
      - class_path: TimelineTokens
    unknown_codes: drop
    draws:
      class_path: ByLength  # A long record gives many windows an epoch.
    seq_sampling_strategy: balanced_random
    eval_seq_sampling_strategy: step_through  # Evaluation scores each token once.
    step_through_overlap: 1
    static_inclusion_mode: prepend
    batch_mode: packed
    max_seq_len: 256
    batch_size: 8
model:
  class_path: CausalLM
  init_args:
    architecture: llama
    config: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 2}
    learning_rate: 0.005
trainer:
  max_epochs: 2
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  default_root_dir: runs/pretrain
  callbacks:
    - class_path: ModelCheckpoint
      init_args:
        dirpath: runs/pretrain/checkpoints
        filename: best
        monitor: val/loss
        enable_version_counter: false
