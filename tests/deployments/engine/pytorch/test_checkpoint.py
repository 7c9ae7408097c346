import torch
from safetensors.torch import save_file

from stopline.deployments.engine.pytorch.network import checkpoint


def test_tensors_are_mapped_without_reading_the_header_again(tmp_path, monkeypatch):
    tensors = {
        "scale": torch.tensor(2.5),
        "codes": torch.arange(15, dtype=torch.uint8).view(3, 5),
        "narrow": torch.randn(7, 3).bfloat16(),
        "shape": torch.tensor([3, 5]),
    }
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    entries = checkpoint.open_tensors(tmp_path)
    monkeypatch.delattr(checkpoint, "safe_open")
    mapped = {name: entry.read() for name, entry in entries.items()}
    torch.testing.assert_close(mapped, tensors, atol=0, rtol=0)
