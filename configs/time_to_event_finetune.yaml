# A classifier of mortality that starts from the model of time_to_event.yaml, pretrained for longer.
#   meds-lightning fit -c configs/time_to_event.yaml --data.max_seq_len 512 --trainer.max_epochs 10
#   meds-lightning fit -c configs/time_to_event_finetune.yaml
#   meds-lightning predict -c configs/time_to_event_finetune.yaml \
#       --ckpt_path runs/time_to_event_finetune/best.ckpt
#   meds-lightning evaluate predictions.parquet
data:
  class_path: MEDSDataModule
  init_args:
    data_dir: data/physionet2012
    task_labels_dir: data/physionet2012/labels/mortality
    cache_dir: .cache/physionet2012
    fitted_from: runs/time_to_event/best.ckpt  # Brings the transforms and the window.
model:
  class_path: CausalClassifier
  init_args:
    learning_rate: 0.0003
trainer:
  max_epochs: 3
  val_check_interval: 0.5
  gradient_clip_val: 1.0
  default_root_dir: runs/time_to_event_finetune
  callbacks:
    - class_path: PretrainedWeights
      init_args:
        modules: [embed, blocks]
    - class_path: ModelCheckpoint
      init_args:
        dirpath: runs/time_to_event_finetune
        filename: best
        monitor: val/auroc
        mode: max
        enable_version_counter: false
