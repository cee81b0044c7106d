import shutil
from pathlib import Path

import pytest
import torch

from crispseg import CrispsegError
from crispseg.model_folder import open_folder
from crispseg.models.networks import read_network
from crispseg.training.run_folder import RunFolder, read_checkpoint

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def flip_a_bit(file, tensor):
    content = bytearray(file.read_bytes())
    content[content.index(tensor.numpy().tobytes())] ^= 1
    file.write_bytes(content)


def test_one_wrong_bit_in_the_weights_is_refused(tmp_path):
    stored, run = open_folder(STORED), RunFolder(tmp_path, resume=False)
    run.save_model(stored.settings, network := read_network(stored), 12.5)
    run.close()
    assert run.best_score(stored.settings) == 12.5
    state = read_network(open_folder(tmp_path)).state_dict()
    torch.testing.assert_close(state, network.state_dict(), rtol=0, atol=0)
    flip_a_bit(tmp_path / "model.safetensors", max(state.values(), key=torch.numel))
    with pytest.raises(CrispsegError, match="safetensors is damaged"):
        open_folder(tmp_path)


def test_one_wrong_bit_in_a_checkpoint_is_refused(tmp_path):
    shutil.copy(STORED / "last.pt", tmp_path)
    tensors = read_checkpoint(tmp_path)["learner"]["average"].values()
    flip_a_bit(
        tmp_path / "last.pt", max(filter(torch.Tensor.is_contiguous, tensors), key=torch.numel)
    )
    with pytest.raises(CrispsegError, match="pt is damaged"):
        read_checkpoint(tmp_path)
