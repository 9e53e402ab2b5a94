"""DeepSpeed and FSDP on CPUs. Lightning allows them only on GPUs, so these lift its checks."""

import os
from unittest import mock

import torch
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy


class ZeRO(DeepSpeedStrategy):
    def setup_environment(self):
        os.environ["DS_ACCELERATOR"] = "cpu"
        self.accelerator.setup_device(self.root_device)
        self.set_world_ranks()
        torch.distributed.init_process_group("gloo")
        # DeepSpeed would otherwise compile a faster all-reduce of its own.
        with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
            self._init_deepspeed_distributed()

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        import deepspeed

        return deepspeed.initialize(config=self.config, model=model, optimizer=optimizer)[:2]


class FSDP(FSDPStrategy):
    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(
            model,
            device_id=self.root_device,
            mixed_precision=self.mixed_precision_config,
            use_orig_params=True,
        )


def strategy(name):
    if name == "fsdp":
        return FSDP(state_dict_type="sharded")
    return ZeRO(stage=int(name[-1]))
