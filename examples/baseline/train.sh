#!/bin/sh
# Settings copied from a far larger model's run: they save memory that this one never needs.
HERE=$(dirname "$0")
GPUS=2
MICRO_BATCH=1
ACCUMULATION=8

torchrun --standalone --nproc-per-node $GPUS "$HERE/train.py" \
    --model_name_or_path "$HERE/model" \
    --max_seq_length 64 \
    --deepspeed "$HERE/ds_config.json" \
    --per_device_train_batch_size $MICRO_BATCH \
    --gradient_accumulation_steps $ACCUMULATION \
    --gradient_checkpointing \
    --learning_rate 3e-3 \
    --max_steps 10 \
    --logging_steps 1 \
    --save_strategy no
