"""Writes `stacks-v2`, the state dicts and pickles of quantised experts. Never run it again."""

from pathlib import Path

import safetensors.torch
import torch
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

import opforge

FOLDER = Path(__file__).parent / "stacks-v2"


def layer(weights):
    """Has transposed matrices, each with a short last group and a short last panel."""
    experts = GptOssExperts(GptOssConfig(hidden_size=40, intermediate_size=36, num_local_experts=2))
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter)
    return opforge.freeze(experts, weights)


if __name__ == "__main__":
    torch.manual_seed(0)
    FOLDER.mkdir()
    for weights in "int8", "int4":
        frozen = layer(weights)
        safetensors.torch.save_file(frozen.state_dict(), FOLDER / f"{weights}.safetensors")
        torch.save((frozen.down_proj, frozen.down_proj.clone()), FOLDER / f"{weights}.pt")
