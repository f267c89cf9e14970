"""The decoder on several ranks: tensor parallel within a stage, and pipelined across stages.

Ranks are numbered by replica, then stage, then tensor rank, so that a tensor group shares a node.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotune.specs.models.shape import Shape
from autotune.workloads.decoder import Cache, Decoder, Part


class SplitDecoder:
    """Every rank of the default process group builds one, at the same time."""

    def __init__(
        self, shape: Shape, *, tp: int, pp: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.rank = dist.get_rank()
        self.replica, place = divmod(self.rank, tp * pp)
        stage, tp_rank = divmod(place, tp)
        grid = torch.arange(dist.get_world_size()).view(-1, pp, tp)
        part = Part(tp=tp, tp_rank=tp_rank, pp=pp, pp_rank=stage, all_reduce=self._all_reduce)
        self.decoder = Decoder(shape, dtype=dtype, device=device, part=part)
        self.first, self.last = stage == 0, stage == pp - 1
        self._tensor_group = _own_group(grid.flatten(0, 1))
        # NCCL runs one group's messages in order, so tokens on their way back to the first stage
        # would wait behind activations that are waiting for them. They get a group of their own.
        pipelines = grid.transpose(1, 2).flatten(0, 1)
        self._forward_group, self._return_group = _own_group(pipelines), _own_group(pipelines)
        ring = grid[self.replica, :, tp_rank].tolist()
        self._previous, self._next = ring[stage - 1], ring[(stage + 1) % pp]
        self._sending: list[Any] = []

    @torch.inference_mode()
    def generate(
        self,
        prompts: Tensor,
        new_tokens: int,
        step_tokens: int,
        after_prefill: Callable[[], None] = lambda: None,
    ) -> Tensor | None:
        """As `Decoder.generate`, with the tokens on the last stage and None on the others.

        The batch is cut into one micro-batch for each stage, which all circle the pipeline at
        once. Prompts go in passes of up to `step_tokens`, but none is cut in two.
        """
        batch, length = prompts.shape
        cache = self.decoder.new_cache(batch, length + new_tokens)
        picked = prompts.new_empty(batch, new_tokens)
        count = min(batch, self.decoder.part.pp)
        micro_batches = [
            slice(*ends) for ends in pairwise(batch * n // count for n in range(count + 1))
        ]
        prompts_a_pass = max(1, step_tokens // length)
        for step in range(new_tokens):
            earlier, self._sending = self._sending, []
            for rows in micro_batches:
                if step == 0:
                    for first in range(rows.start, rows.stop, prompts_a_pass):
                        some = slice(first, min(first + prompts_a_pass, rows.stop))
                        self._pass(prompts[some], cache.of(some), 0, picked[some, :1])
                else:
                    tokens = self._returned(picked[rows, step - 1 : step])
                    self._pass(tokens, cache.of(rows), length + step - 1, picked[rows, step, None])
                if self.last and not self.first and step + 1 < new_tokens:
                    self._send(picked[rows, step, None], self._return_group)
            _finish(earlier)
            if step == 0:
                after_prefill()
        _finish(self._sending)
        return picked if self.last else None

    def _pass(self, tokens: Tensor, cache: Cache, start: int, picked: Tensor) -> None:
        """Stages after the first use only the shape of `tokens`. The last fills `picked`."""
        decoder = self.decoder
        if self.first:
            x = decoder.embed(tokens, start)
        else:
            x = tokens.new_empty(*tokens.shape, decoder.shape.hidden, dtype=decoder.dtype)
            dist.recv(x, self._previous, group=self._forward_group)
        x = decoder.advance(x, cache, start)
        if self.last:
            picked.copy_(decoder.pick(x))
        else:
            self._send(x, self._forward_group)

    def _returned(self, tokens: Tensor) -> Tensor:
        if self.first and not self.last:
            tokens = tokens.new_empty(tokens.shape)
            dist.recv(tokens, self._previous, group=self._return_group)
        return tokens

    def _send(self, tensor: Tensor, group: Any) -> None:
        self._sending.append(dist.isend(tensor.contiguous(), self._next, group=group))

    def _all_reduce(self, partial: Tensor) -> Tensor:
        if self._tensor_group is not None:
            dist.all_reduce(partial, group=self._tensor_group)
        return partial


def _own_group(rows: Tensor) -> Any:
    """The group of the row that holds this rank. None where each rank is alone."""
    if rows.shape[1] == 1:
        return None
    return dist.new_subgroups_by_enumeration(rows.tolist())[0]


def _finish(sends: list[Any]) -> None:
    while sends:
        sends.pop().wait()
