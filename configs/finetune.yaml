# A classifier that starts from the fit and the whole model of pretrain.yaml.
#   meds-lightning fit -c configs/finetune.yaml
#   meds-lightning test -c configs/finetune.yaml \
#       --ckpt_path runs/finetune/checkpoints/best.ckpt
data:
  class_path: MEDSDataModule
  init_args:
    data_dir: data/mimic_iv_demo
    cache_dir: .cache/mimic_iv_demo
    task_labels_dir: data/mimic_iv_demo/labels/short_LOS
    fitted_from: runs/pretrain/checkpoints/best.ckpt  # Brings the transforms and the vocabulary.
    static_inclusion_mode: prepend
    max_seq_len: 256
    batch_size: 8
model:
  class_path: CausalLMClassifier
  init_args:
    architecture: llama
    config: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 2}
    learning_rate: 0.001
trainer:
  max_epochs: 10
  log_every_n_steps: 5
  default_root_dir: runs/finetune
  callbacks:
    - class_path: PretrainedWeights
      init_args:
        modules: {backbone: ""}  # The whole model of fitted_from becomes the `backbone`.
    - class_path: ModelCheckpoint
      init_args:
        dirpath: runs/finetune/checkpoints
        filename: best
        monitor: val/loss
        enable_version_counter: false
